# A new model of 7M parameters learns from SmolLM2. Give text or chats as --data.train.
task: distill
distill:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
model:
  dim: 128
  n_layers: 4
  n_heads: 4
  tie_embeddings: true
data:
  seq_len: 256
optim:
  lr: 5.0e-3
  schedule: wsd
