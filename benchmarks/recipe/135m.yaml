# @package _global_
# Every shape here has an untied head, as torchtitan's Llama does, and runs on one device.
model:
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    rms_norm_eps: 1.0e-5
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
train:
  global_batch: 16
  micro_batch: 16
schedule:
  name: wsd
  decay: 0.4
cluster:
  ranks_per_node: 1
