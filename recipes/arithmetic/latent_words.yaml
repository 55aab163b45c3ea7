# morph-trl latent --config arithmetic/latent_words
# SmolLM2-135M answers three-step word problems after three latents. About 11 minutes on two cores with bf16;
# it gets about half of them right. docs/results.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: output/arithmetic-latent-words
task: arithmetic
task_options: {digits: 1, steps: 3, operators: "+-*", max_value: 20, in_words: true, train_size: 10000, test_size: 1000}
num_latents: 3
answer_only: true
result_weight: 1.0
infonce_weight: 0.0
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 150}
warmup_steps: 20
max_steps: 500
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
eval_fraction: 0.03
eval_steps: 0.5
logging_steps: 25
save_steps: 100
save_total_limit: 1
