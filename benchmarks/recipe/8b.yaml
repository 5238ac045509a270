# @package _global_
# Llama 3.1 8B.
defaults:
  - "1b"
  - _self_
model:
  config:
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
data:
  seq_len: 8192
train:
  global_batch: 4
  micro_batch: 1
