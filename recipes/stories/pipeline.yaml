# morph-trl run stories [--data stories.jsonl]
# SFT teaches stories, DPO teaches ending them, and GRPO teaches using the keywords: see docs/results.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: stories
task_options: {max_words: 130}
template: user_assistant
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
batch_size: 100
stages:
  - eval
  - sft: {max_rows: 240, num_train_epochs: 1, per_device_train_batch_size: 4, learning_rate: 1.0e-3, warmup_steps: 5}
  - eval
  - mine: {limit: 100, samples: 4, temperature: 0.8, min_gap: 0.25}
  - dpo: {num_train_epochs: 1, per_device_train_batch_size: 2, learning_rate: 1.5e-4, logging_steps: 5}
  - eval
  - grpo: {config: grpo.yaml}
  - eval
