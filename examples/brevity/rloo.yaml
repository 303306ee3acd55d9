# RLOO against the best model of reward.yaml. Run both: tunefleet run reward.yaml rloo.yaml
name: brevity-rloo
trainer: rloo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: pairs.jsonl, eval: 0.15, eval_limit: 2, chat: true}
rewards: [{model: {sweep: brevity-reward}}]
lora: {r: 8, target_modules: all-linear}
args:
  learning_rate: {choice: [1e-4, 1e-3]}
  max_steps: 4
  per_device_train_batch_size: 4
  num_generations: 4
  max_completion_length: 16
  logging_steps: 1
chunks: 2
