# GPT-2 124M from scratch on 10 billion tokens of FineWeb-Edu, with HellaSwag. It needs a TPU or a GPU.
# The optimizer and the schedule are those of benchmarks/time_to_loss.py. The rate hasn't been tuned at this size.
model_type: gpt2
config_overrides: attn_pdrop=0,resid_pdrop=0,embd_pdrop=0
tokenizer_name: openai-community/gpt2
dataset_name: HuggingFaceFW/fineweb-edu
dataset_config_name: sample-10BT
streaming: true
block_size: 1024
do_train: true
do_eval: true
per_device_train_batch_size: 32
total_train_batch_tokens: 524288
max_steps: 19000
optim: muon
learning_rate: 2e-3
lr_scheduler_type: warmup_stable_decay
warmup_ratio: 0.05
lr_decay_steps: 7600
weight_decay: 0.1
adam_beta2: 0.95
logging_steps: 20
eval_steps: 1000
eval_tasks: [hellaswag]
save_steps: 1000
save_total_limit: 2
output_dir: gpt2-fineweb-edu
