# A reward model that scores a short answer above a flowery one. rloo.yaml trains against it.
name: brevity-reward
trainer: reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: pairs.jsonl, eval: 0.15, chat: true}
lora: {r: 8, target_modules: all-linear}
args:
  learning_rate: {choice: [1e-4, 1e-3]}
  max_steps: 6
  per_device_train_batch_size: 2
  logging_steps: 1
chunks: 2
