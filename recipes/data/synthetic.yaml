# @package _global_
data:
  synthetic: true
  path: null
  eval_path: null
  tokenizer: null
checkpoint:
  every: null  # never, unless asked on the command line
