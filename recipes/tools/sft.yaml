# accelerate launch recipes/sft.py --config recipes/tools/sft.yaml
# Teaches the model to hand four-digit products to the calculator. Then: morph-trl chat output/tools-sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
task: multiplication
task_options: {train_size: 800}
output_dir: output/tools-sft
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.5e-3
warmup_steps: 4
per_device_train_batch_size: 8
num_train_epochs: 1
logging_steps: 5
save_steps: 10
save_total_limit: 1
