# accelerate launch recipes/sft.py --config recipes/gsm8k/sft.yaml [--dataset_name train.jsonl] [--load_in_4bit]
# A short run that suits a CPU. The loss falls; docs/results.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
task: gsm8k
output_dir: output/gsm8k-sft
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 5.0e-4
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 10
logging_steps: 1
