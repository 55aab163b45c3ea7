# accelerate launch recipes/latent.py --config recipes/gsm8k/latent_gpu.yaml [--dataset_name train.jsonl] [--load_in_4bit]
# Sized for a 16 GB GPU, where it has not been run. Expect less accuracy than with the steps written out, and read the
# verdict on the latents that `morph-trl eval` gives.
model_name_or_path: Qwen/Qwen2.5-1.5B
task: gsm8k
output_dir: output/gsm8k-latent-gpu
num_latents: 6
answer_only: true
step_weight: 1.0
result_weight: 1.0
infonce_weight: 0.0
use_peft: true
lora_r: 64
lora_alpha: 64
lora_dropout: 0.0
learning_rate: 2.0e-4
warmup_steps: 50
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_train_epochs: 10
