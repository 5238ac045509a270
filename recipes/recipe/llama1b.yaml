# @package _global_
# Llama 3.2 1B's shape. Rate and 2M-token batch are TinyLlama's; the length is Chinchilla's 20
# tokens a parameter (25B).
defaults:
  - llama8b
  - _self_
model:
  config:
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    tie_word_embeddings: true
    rope_scaling:
      factor: 32.0
data:
  seq_len: 4096
train:
  steps: 12000
optimizer:
  lr: 4.0e-4
