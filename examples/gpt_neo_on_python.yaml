# The predecessor's own recipe: GPT-Neo 125M, fine-tuned on Python functions. It needs a TPU or a GPU.
model_name_or_path: EleutherAI/gpt-neo-125m
dataset_name: code-search-net/code_search_net
dataset_config_name: python
text_column_name: whole_func_string
block_size: 1024
do_train: true
do_eval: true
per_device_train_batch_size: 16
per_device_eval_batch_size: 16
learning_rate: 3e-4
weight_decay: 0.1
warmup_steps: 100
num_train_epochs: 1
logging_steps: 50
eval_steps: 500
save_total_limit: 2
sample_prompts: ["def fibonacci(n):"]
output_dir: gpt-neo-python
