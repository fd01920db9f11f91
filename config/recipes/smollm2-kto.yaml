# KTO. Give replies that are labelled true or false as --data.train.
task: kto
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
kto:
  beta: 0.1
train:
  batch_size: 16
  log_every: 1
optim:
  schedule: linear
