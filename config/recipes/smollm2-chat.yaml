# Fine-tune a small published chat model; it fits on a laptop. Give --data.train.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  epochs: 1
  batch_size: 8
  log_every: 1
optim:
  lr: 1.0e-4
  schedule: constant
  warmup_steps: 0
