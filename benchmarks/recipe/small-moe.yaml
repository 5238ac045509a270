# @package _global_
# A mixture of experts for a CPU.
defaults:
  - small-2k
  - _self_
model:
  config:
    model_type: qwen3_moe
    head_dim: 64
    num_experts: 32
    num_experts_per_tok: 4
    moe_intermediate_size: 128
    norm_topk_prob: true
