# @package _global_
# Llama 3.1 8B. Peak rate and cosine decay are the Llama 3 paper's, as is the 4M-token batch that
# it starts with; the length is Chinchilla's 20 tokens a parameter (168B).
# One trn2.48xlarge runs it as FSDP 16 x TP 4; GPUs use FSDP alone.
model:
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rms_norm_eps: 1.0e-5
    rope_theta: 500000
    rope_scaling:
      rope_type: llama3
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: HuggingFaceTB/SmolLM3-3B-Base  # Llama 3's vocabulary, ungated
  seq_len: 8192
train:
  steps: 40000
  global_batch: 512
optimizer:
  lr: 3.0e-4
log:
  every: 1
checkpoint:
  every: 50  # about an hour on one node
  keep: 2
