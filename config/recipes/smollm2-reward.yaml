# A reward model. Give preference pairs as --data.train.
task: reward
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  log_every: 1
optim:
  lr: 5.0e-5
  schedule: linear
