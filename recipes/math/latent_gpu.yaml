# accelerate launch recipes/latent.py --config recipes/math/latent_gpu.yaml [--dataset_name train.jsonl] [--load_in_4bit]
# Sized for a 16 GB GPU, where it has not been run. Expect less accuracy than with the steps written out, and read the
# verdict on the latents that `morph-trl eval` gives.
model_name_or_path: Qwen/Qwen2.5-1.5B
task: math
output_dir: output/math-latent-gpu
num_latents: 6
answer_only: true
step_weight: 1.0
result_weight: 1.0
infonce_weight: 0.0
max_prompt_length: 512
max_answer_length: 768
use_peft: true
lora_r: 64
lora_alpha: 64
lora_dropout: 0.0
learning_rate: 2.0e-4
warmup_steps: 50
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
num_train_epochs: 10
