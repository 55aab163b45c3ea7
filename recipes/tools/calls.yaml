# accelerate launch recipes/sft.py --config recipes/tools/calls.yaml --dataset_name conversations.json
# Teaches the model to call the tools of OpenAI or ShareGPT conversations. docs/components.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
task: tool_calls
task_options: {test_size: 40}
output_dir: output/tools-calls
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
warmup_steps: 4
per_device_train_batch_size: 2
num_train_epochs: 1
logging_steps: 5
save_steps: 10
save_total_limit: 1
