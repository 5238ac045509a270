# @package _global_
# Llama 3.2 1B.
defaults:
  - "135m"
  - _self_
model:
  config:
    vocab_size: 128256
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
data:
  seq_len: 4096
train:
  global_batch: 8
  micro_batch: 4
