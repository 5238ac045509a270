synthetic: true
path: null
eval_path: null
tokenizer: null
