# A student learns from the best model of sweep.yaml, and needs only prompts.
# Run both: tunefleet run sweep.yaml distillation.yaml
name: orders-student
trainer: distillation
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {sweep: orders}
data:
  train: orders.csv
  eval: 0.1
  eval_limit: 4
  columns: {prompt: order}
  chat: true
lora: {r: 4, target_modules: all-linear}
args:
  learning_rate: {choice: [3e-4, 2e-3]}
  max_steps: 4
  per_device_train_batch_size: 4
  max_completion_length: 16
  logging_steps: 1
chunks: 2
