# @package _global_
# `sft`, but only adapters are trained and saved. They take about ten times the rate.
defaults:
  - sft
  - _self_
model:
  lora:
    rank: 16
optimizer:
  lr: 1.0e-3
