# The shakespeare recipe with AdamW alone, for comparison.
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
  lr: 2.0e-3
  schedule: wsd
  warmup_steps: 100
  decay_steps: 800
  betas: [0.9, 0.99]
