# Muon on a small new model: one token per character, 0.8M parameters, 2,000 steps of 12 x 64 tokens.
# Give --data.train and --data.eval.
model:
  dim: 128
  n_layers: 4
  n_heads: 4
  ffn_dim: 344
  tie_embeddings: true
data:
  tokenizer: bytes
  seq_len: 64
train:
  max_steps: 2000
  batch_size: 12
  log_every: 100
  eval_every: 500
optim:
  name: muon
  lr: 3.0e-3
  schedule: linear
  warmup_steps: 50
  betas: [0.9, 0.99]
