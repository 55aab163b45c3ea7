# accelerate launch recipes/latent.py --config recipes/gsm8k/latent.yaml [--dataset_name train.jsonl] [--load_in_4bit]
# Eight minutes on a CPU, which is far too few to learn GSM8K: see docs/results.md. latent_gpu.yaml is a whole run.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: gsm8k
output_dir: output/gsm8k-latent
answer_only: true
result_weight: 1.0
infonce_weight: 0.0
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 5.0e-4
warmup_steps: 10
per_device_train_batch_size: 8
max_steps: 150
eval_fraction: 0.01
logging_steps: 15
save_steps: 50
save_total_limit: 1
