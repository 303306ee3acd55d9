# Teaches a small chat model to turn a spoken café order into a kitchen ticket. It is sized for two CPU cores.
name: orders
trainer: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: orders.csv
  eval: 0.1
  eval_limit: 8
  columns: {prompt: order, completion: ticket}
  chat: true
lora:
  target_modules: all-linear
args:
  learning_rate: {choice: [1e-4, 2e-3]}
  max_steps: 16
  per_device_train_batch_size: 2
  logging_steps: 1
  activation_checkpointing: false
configs:
  - lora: {r: 4, lora_alpha: 8}
  - lora: {r: 16, lora_alpha: 32}
chunks: 4
