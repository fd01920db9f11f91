# A new model in the shape of LLaMA-2 7B, with 4M tokens a step.
# Give --data.train, and --data.tokenizer for a vocabulary other than a new one of 32,000.
deepspeed_config: auto
model:
  dim: 4096
  n_layers: 32
  n_heads: 32
  n_kv_heads: 32
  ffn_dim: 11008
  tie_embeddings: false
data:
  tokenizer: bpe:32000
  seq_len: 4096
  eval_fraction: 0.001
train:
  batch_size: 1024
optim:
  lr: 3.0e-4
  schedule: cosine
  warmup_steps: 2000
  min_lr_ratio: 0.1
