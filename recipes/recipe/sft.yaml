# @package _global_
# Fine-tunes every weight on conversations. As it stands, it teaches SmolLM2 to talk like a pirate
# on a laptop, from 36 model-written conversations. docs/fine-tuning.md scales it to Llama 8B.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: ${recipes:}/recipe/pirate.jsonl
  seq_len: 512
  isolate_documents: true
train:
  epochs: 3
  global_batch: 1
optimizer:
  lr: 1.0e-4
  weight_decay: 0
log:
  every: 1
checkpoint:
  keep: 2
