# A small new model on the reference text that ships with Python: no download, two minutes on a CPU.
output_dir: checkpoints/quickstart
model:
  dim: 128
  n_layers: 4
  n_heads: 4
  tie_embeddings: true
data:
  train: python-reference
  seq_len: 128
train:
  max_steps: 1000
  batch_size: 8
  log_every: 50
  eval_every: 250
  sample_prompt: 'The "for" statement'
optim:
  lr: 3.0e-3
  schedule: wsd
  warmup_steps: 50
