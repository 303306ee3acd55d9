# DPO: teaches a small chat model to prefer a short answer to a flowery one.
name: brevity
trainer: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: pairs.jsonl
  eval: 0.15
  eval_limit: 4
  chat: true
lora: {r: 8, target_modules: all-linear}
args:
  learning_rate: 1e-4
  beta: {choice: [0.05, 0.3]}
  max_steps: 6
  per_device_train_batch_size: 2
  precompute_ref_log_probs: true
  logging_steps: 1
chunks: 2
