# A new model in the shape of LLaMA-2 13B, with 4M tokens a step.
# Give --data.train, and --data.tokenizer for a vocabulary other than a new one of 32,000.
deepspeed_config: auto
model:
  dim: 5120
  n_layers: 40
  n_heads: 40
  n_kv_heads: 40
  ffn_dim: 13824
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
