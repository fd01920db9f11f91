# LoRA on every linear layer of a small published chat model. Give --data.train.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
  alpha: 32
train:
  log_every: 1
optim:
  lr: 5.0e-4
  schedule: constant
  warmup_steps: 0
