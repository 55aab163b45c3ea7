# accelerate launch recipes/distill.py, after recipes/sft.py has trained the teacher
# A new adapter learns from the logits of that one, on the task's answers.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
teacher_model_name_or_path: output/arithmetic-sft
teacher_top_logits: 32
task: arithmetic
output_dir: output/arithmetic-distill
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
warmup_steps: 5
per_device_train_batch_size: 16
num_train_epochs: 1
