# The best that we found for a megabyte of text in 3 minutes on 2 cores: 0.9M parameters, 3 epochs.
# Give --data.train and --data.eval.
model:
  dim: 128
  n_layers: 5
  n_heads: 2
  ffn_dim: 256
data:
  tokenizer: bytes
  seq_len: 256
  shift_windows: true
train:
  max_steps: 1400
  batch_size: 8
  log_every: 100
  eval_every: 700
optim:
  name: muon
  lr: 8.0e-3
  schedule: linear
  warmup_steps: 50
  weight_decay: 0.4
  betas: [0.9, 0.99]
