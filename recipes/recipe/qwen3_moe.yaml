# @package _global_
# Qwen3-30B-A3B's shape, at its first stage's sequence length, with OLMoE's rate and 4M-token
# batch, for 100B tokens.
model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 6144
    moe_intermediate_size: 768
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    router_aux_loss_coef: 0.001
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    max_position_embeddings: 32768
    rope_theta: 1000000
data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: Qwen/Qwen3-30B-A3B-Base
  seq_len: 4096
train:
  steps: 24000
  global_batch: 1024
optimizer:
  lr: 4.0e-4
log:
  every: 1
checkpoint:
  every: 50  # about an hour on one node
  keep: 2
