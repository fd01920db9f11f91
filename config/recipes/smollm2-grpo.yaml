# GRPO on short replies. Give prompts as --data.train; --grpo.reward may name another function.
task: grpo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
grpo:
  reward: number
  group_size: 8
  max_new_tokens: 32
train:
  batch_size: 4
  log_every: 1
optim:
  lr: 2.0e-5
  schedule: constant
  warmup_steps: 0
