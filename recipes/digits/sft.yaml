# accelerate launch recipes/sft.py
# multimodal_fusion learns to read scikit-learn's handwritten digits.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: digits
output_dir: output/digits-sft
components: {multimodal_fusion: {size: 84}}
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
warmup_steps: 5
per_device_train_batch_size: 16
num_train_epochs: 2
eval_fraction: 0.1
eval_strategy: epoch
