# @package _global_
# A Llama for a CPU, most of whose work is the blocks.
defaults:
  - "small-49k"
  - _self_
model:
  config:
    vocab_size: 2048
