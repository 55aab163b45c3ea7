# accelerate launch recipes/grpo.py --config recipes/gsm8k/grpo.yaml [--dataset_name train.jsonl]
# Continues the adapter of sft.yaml. It solves few problems, so those with no right sample are replaced.
model_name_or_path: output/gsm8k-sft
task: gsm8k
output_dir: output/gsm8k-grpo
activation_checkpointing: false
dynamic_sampling: true
learning_rate: 1.0e-4
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_tokens_per_pass: 640  # saves memory
max_completion_length: 192
temperature: 0.7
max_steps: 8
logging_steps: 1
