# A small Llama from scratch on Python's standard library. The README's first command makes stdlib.txt.
model_type: llama
config_overrides: num_hidden_layers=3,hidden_size=128,num_attention_heads=4,intermediate_size=384,max_position_embeddings=128,tie_word_embeddings=true
tokenizer_vocab_size: 2048
train_file: stdlib.txt
do_train: true
do_eval: true
max_eval_samples: 256
per_device_train_batch_size: 16
learning_rate: 4e-3
adam_beta2: 0.95
warmup_steps: 30
max_steps: 600
logging_steps: 50
save_steps: 200
output_dir: out
