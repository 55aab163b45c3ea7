# accelerate launch recipes/grpo.py [--model_name_or_path output/arithmetic-dpo]
# Rewards the right answer. The reward is the accuracy of samples, so it lies below that of greedy answers.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
output_dir: output/arithmetic-grpo
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
per_device_train_batch_size: 64
max_completion_length: 8
max_steps: 12
logging_steps: 2
