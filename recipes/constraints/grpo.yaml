# accelerate launch recipes/grpo.py --config recipes/constraints/grpo.yaml
# The training stage of `morph-trl run constraints`.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
task: constraints
output_dir: output/constraints-grpo
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
per_device_train_batch_size: 64
max_completion_length: 48
learning_rate: 3.0e-4
max_steps: 120
logging_steps: 10
eval_fraction: 0.025
eval_steps: 0.5
num_generations_eval: 1
per_device_eval_batch_size: 100
