# Train only the last 4 blocks and the final norm, which saves most of the backward pass.
# Give --data.train.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
freeze:
  all_but_last: 4
train:
  log_every: 1
optim:
  lr: 3.0e-4
  schedule: cosine
