# morph-trl run gsm8k [--data train.jsonl --test_data test.jsonl]
# Sized for a 16 GB GPU, where it has not been run. The model is strong at this already, so it learns from its own
# right answers, and not from the terser reference solutions. Expect a small change, and read its interval.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
task: gsm8k
use_peft: true
lora_dropout: 0.0
max_length: 768
max_new_tokens: 384
max_tokens_per_pass: 8192
stages:
  - eval
  - mine: {format: sft, sample: 1000, samples: 4, temperature: 0.8}
  - sft: {learning_rate: 5.0e-5, num_train_epochs: 1, per_device_train_batch_size: 4, gradient_accumulation_steps: 4}
  - eval
  - mine: {sample: 2000, samples: 4, seed: 1}
  - dpo: {learning_rate: 1.0e-5, num_train_epochs: 1, per_device_train_batch_size: 2, gradient_accumulation_steps: 8}
  - eval
  - grpo:
      max_steps: 200
      per_device_train_batch_size: 8
      gradient_accumulation_steps: 8
      max_completion_length: 384
      learning_rate: 1.0e-5
  - eval
