# accelerate launch recipes/latent.py --config recipes/math/latent.yaml [--dataset_name train.jsonl] [--load_in_4bit]
# A short run that suits a CPU, to try the trainer: far too few rows to learn from. latent_gpu.yaml is a whole run.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: math
output_dir: output/math-latent
answer_only: true
step_weight: 1.0
result_weight: 1.0
infonce_weight: 0.0
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 5.0e-4
per_device_train_batch_size: 4
max_rows: 80
max_steps: 20
logging_steps: 1
