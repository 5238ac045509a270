# @package _global_
# SmolLM2-135M's shape, rate and schedule, on 10B tokens where the published model saw 2T.
model:
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    max_position_embeddings: 8192
    rms_norm_eps: 1.0e-5
    rope_theta: 100000
    tie_word_embeddings: true
    initializer_range: 0.041666666666666664
data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: HuggingFaceTB/SmolLM2-135M
train:
  steps: 10000
  global_batch: 512
optimizer:
  lr: 3.0e-3
  weight_decay: 0.01
schedule:
  name: wsd
  floor: 0
