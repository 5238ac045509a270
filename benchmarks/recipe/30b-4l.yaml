# @package _global_
# Qwen3-30B-A3B, cut to fit one card.
defaults:
  - qwen3_moe
  - _self_
model:
  config:
    num_hidden_layers: 4
train:
  global_batch: 4
  micro_batch: 1
log:
  every: 10
cluster:
  ranks_per_node: 1
