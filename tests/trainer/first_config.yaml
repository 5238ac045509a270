recipe: tiny
seed: 0
device: auto
compile: auto
replay: auto
precision: auto
profile: null
model:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    rms_norm_eps: 1.0e-05
  pretrained: null
  implementation: auto
  lora:
    rank: 0
    alpha: null
    targets: null
data:
  synthetic: false
  path: corpus
  weights: null
  column: null
  eval_path: null
  held_out: 256
  tokenizer: bytes
  special_tokens: false
  seq_len: 128
  isolate_documents: false
  chat_template: null
train:
  steps: 500
  epochs: null
  global_batch: 16
  micro_batch: null
  stop_at: null
  max_minutes: null
  skip: null
  max_non_finite: 5
  recompute: auto
  recompute_share: null
optimizer:
  name: muon
  lr: 0.004
  clip: 1.0
  weight_decay: 0.1
  compact: false
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
schedule:
  name: wsd
  warmup: 2000
  decay: 0.4
  floor: 0.1
parallel:
  replicate: 1
  shard: null
  tp: null
  cp: 1
  pp: 1
  ep: 1
  stages_per_rank: 1
  traced: false
  reshard: null
log:
  every: 50
  untimed_steps: 2
  wandb: null
eval:
  every: 100
checkpoint:
  every: 500
  keep: 2
  keep_every: 0
  mirror: null
run:
  dir: outputs/tiny-bcc65e6b
  hang_seconds: 300.0
cluster:
  instance: null
  nodes: 1
  ranks_per_node: null
  partition: null
  account: null
  time: null
  notice: 300
  restarts: 3
  sbatch: ''
  prepare_partition: null
  prepare_nodes: 1
