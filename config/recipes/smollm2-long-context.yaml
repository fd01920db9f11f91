# Twice the source's context, by linear rope scaling. Give long texts as --data.train.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  rope_factor: 2
  activation_checkpointing: true
data:
  seq_len: 16384
optim:
  schedule: cosine
