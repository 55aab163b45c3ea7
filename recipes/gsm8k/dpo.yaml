# accelerate launch recipes/dpo.py --config recipes/gsm8k/dpo.yaml --dataset_name pairs.jsonl
# Continues the adapter of sft.yaml, so the loss starts at ln 2 = 0.693. `morph-trl mine` makes such pairs.
model_name_or_path: output/gsm8k-sft
output_dir: output/gsm8k-dpo
activation_checkpointing: false
learning_rate: 1.0e-4
per_device_train_batch_size: 2
max_steps: 10
logging_steps: 1
