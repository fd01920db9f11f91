# The best that we found for a megabyte of text in 15 minutes on 2 cores: 1.6M parameters, 10 epochs.
# Give --data.train and --data.eval.
model:
  dim: 160
  n_layers: 6
  n_heads: 4
  ffn_dim: 320
data:
  tokenizer: bytes
  seq_len: 256
  shift_windows: true
train:
  max_steps: 3200
  batch_size: 12
  log_every: 100
  eval_every: 800
optim:
  name: muon
  lr: 6.0e-3
  schedule: linear
  warmup_steps: 50
  weight_decay: 0.6
  betas: [0.9, 0.99]
