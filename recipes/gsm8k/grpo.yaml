# accelerate launch recipes/grpo.py --config recipes/gsm8k/grpo.yaml [--dataset_name train.jsonl]
# Continues the adapter of sft.yaml. A model this small solves few problems: expect the warning about equal rewards.
model_name_or_path: output/gsm8k-sft
task: gsm8k
output_dir: output/gsm8k-grpo
activation_checkpointing: false
per_device_train_batch_size: 8
max_completion_length: 128
temperature: 0.7
max_steps: 10
logging_steps: 1
