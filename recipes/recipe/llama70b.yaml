# @package _global_
# Llama 3.1 70B, at the Llama 3 paper's peak rate, for 1.4T tokens (20 a parameter).
# Four trn2.48xlarge run it as FSDP 64 x TP 4.
defaults:
  - llama8b
  - _self_
model:
  config:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
train:
  steps: 335000
optimizer:
  lr: 1.5e-4
checkpoint:
  every: 20
