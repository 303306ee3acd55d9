# GRPO: rewards the right sum, and to a lesser degree a short answer.
name: sums
trainer: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums.csv
  eval: 0.1
  eval_limit: 2
  columns: {prompt: question}
  chat: true
rewards: [rewards.py:correct, rewards.py:brief]
lora: {r: 8, target_modules: all-linear}
args:
  learning_rate: {choice: [1e-4, 1e-3]}
  reward_weights: [1.0, 0.2]
  max_steps: 4
  per_device_train_batch_size: 4
  num_generations: 4
  max_completion_length: 16
  logging_steps: 1
chunks: 2
