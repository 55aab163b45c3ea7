# accelerate launch recipes/kto.py [--model_name_or_path output/arithmetic-sft]
# Right answers and plausible slips, each with its label. The loss starts at 0.5.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
output_dir: output/arithmetic-kto
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
per_device_train_batch_size: 32
max_steps: 16
logging_steps: 4
