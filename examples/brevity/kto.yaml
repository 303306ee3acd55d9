# KTO: learns from answers that are each labelled good or bad. Of a pair, TRL makes one of each.
name: brevity-kto
trainer: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: pairs.jsonl, eval: 0.15, eval_limit: 4, chat: true}
lora: {r: 8, target_modules: all-linear}
args:
  learning_rate: {choice: [1e-4, 5e-4]}
  max_steps: 6
  per_device_train_batch_size: 4
  logging_steps: 1
chunks: 2
