# accelerate launch recipes/dpo.py [--model_name_or_path output/arithmetic-sft]
# The right answer against a plausible slip. The loss starts at ln 2 = 0.693.
# The learning rate is 2e-5 for the adapter, and 5e-7 with `--use_peft false`.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
output_dir: output/arithmetic-dpo
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
beta: 0.1
max_grad_norm: 1.0
weight_decay: 0.0
per_device_train_batch_size: 16
max_steps: 16
logging_steps: 4
