# @package _global_
# A byte-level Llama that learns Python from the standard library in a minute on two cores.
model:
  config:  # no vocab_size: it follows the tokenizer
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    rms_norm_eps: 1.0e-5
data:
  path: ${stdlib:}/*.py
  tokenizer: bytes
  seq_len: 128
train:
  steps: 500
  global_batch: 16
optimizer:
  name: ${scratch_or_pretrained:muon,adamw}
  lr: ${scratch_or_pretrained:4.0e-3,1.0e-4}
schedule:
  name: wsd
  decay: 0.4
log:
  every: 50
eval:
  every: 100
checkpoint:
  keep: 2
