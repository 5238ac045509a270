# @package _global_
# Llama 3.1 8B on sequences of 65,536 tokens: a context extension of 10B tokens, at the same 4M
# tokens a step and a tenth of the rate. Give model.pretrained to start from trained weights.
defaults:
  - llama8b
  - _self_
data:
  seq_len: 65536
train:
  steps: 2400
  global_batch: 64
optimizer:
  lr: 3.0e-5
parallel:
  cp: 8
