# accelerate launch recipes/latent.py --config recipes/gsm8k/latent.yaml [--dataset_name train.jsonl] [--load_in_4bit]
# A short run that suits a CPU. Both losses fall; docs/results.md has the figures. latent_gpu.yaml is a whole run.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: gsm8k
output_dir: output/gsm8k-latent
answer_only: true
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
per_device_train_batch_size: 4
max_rows: 40
max_steps: 20
logging_steps: 1
