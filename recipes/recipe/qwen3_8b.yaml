# @package _global_
# Qwen3-8B's shape and the 4,096 tokens of its first stage, with llama8b's rate, 4M-token batch
# and length. To go on from the published weights, add model.pretrained=Qwen/Qwen3-8B-Base.
# One trn2.48xlarge runs it as FSDP 16 x TP 4; GPUs use FSDP alone.
model:
  config:
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 32768
    rope_theta: 1000000
data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: Qwen/Qwen3-8B-Base
  seq_len: 4096
train:
  steps: 40000
  global_batch: 1024
optimizer:
  lr: 3.0e-4
log:
  every: 1
checkpoint:
  every: 50  # about an hour on one node
  keep: 2
