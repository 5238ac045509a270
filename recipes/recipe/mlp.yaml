# @package _global_
# A throughput check: 50 timed steps of a model so small that overhead is most of each.
compile: false
precision: fp32
model:
  config:
    model_type: mlp
    hidden_size: 1024
    num_hidden_layers: 2
data:
  synthetic: true
train:
  steps: 60
  global_batch: 16
optimizer:
  name: sgd
  lr: 0.01
  clip: 0
  weight_decay: 0
schedule:
  name: constant
  warmup: 0
log:
  every: 60
  untimed_steps: 10
cluster:
  ranks_per_node: 1
