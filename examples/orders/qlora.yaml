# QLoRA on the same orders, ranked by how many tickets the model writes exactly right.
name: orders-qlora
trainer: sft
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
data:
  train: orders.csv
  eval: 0.1
  eval_limit: 4
  columns: {prompt: order, completion: ticket}
  chat: true
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
args:
  learning_rate: {choice: [5e-4, 2e-3]}
  optim: adamw_8bit
  max_steps: 16
  per_device_train_batch_size: 2
  logging_steps: 1
metrics:
  function: metrics.py:exact_match
  generation: {max_new_tokens: 12}
objective: {eval_exact_match: max}
chunks: 2
