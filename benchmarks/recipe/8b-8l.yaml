# @package _global_
# Llama 3.1 8B, cut to fit one card with fp32 state.
defaults:
  - "8b"
  - _self_
model:
  config:
    num_hidden_layers: 8
