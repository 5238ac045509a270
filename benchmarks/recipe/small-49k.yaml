# @package _global_
# A Llama for a CPU, most of whose work is the head.
defaults:
  - "135m"
  - _self_
model:
  config:
    hidden_size: 256
    intermediate_size: 768
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
data:
  seq_len: 256
train:
  global_batch: 8
  micro_batch: null
