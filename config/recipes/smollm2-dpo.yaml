# DPO. Give preference pairs as --data.train.
task: dpo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
dpo:
  beta: 0.1
train:
  log_every: 1
optim:
  schedule: linear
