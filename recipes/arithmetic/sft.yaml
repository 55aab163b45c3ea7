# accelerate launch recipes/sft.py
# Two-digit sums and differences. Held-out accuracy rises from about 21% to about 70%.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
output_dir: output/arithmetic-sft
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
warmup_steps: 5
per_device_train_batch_size: 16
num_train_epochs: 1
