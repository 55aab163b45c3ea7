# morph-trl latent --config arithmetic/latent_scratch
# A small Llama from random weights answers six-step sums after six latents. Under two minutes on two cores;
# it gets nearly all of them right. docs/results.md has the figures.
architecture: llama
architecture_config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 4, vocab_size: 300}
output_dir: output/arithmetic-latent-scratch
task: arithmetic
task_options: {digits: 1, steps: 6, operators: "+-*", max_value: 20, train_size: 30000, test_size: 1000}
num_latents: 6
answer_only: true
step_weight: 1.0
result_weight: 1.0
infonce_weight: 0.0
muon: true
learning_rate: 5.0e-3
warmup_steps: 20
weight_decay: 0.1
max_steps: 1000
per_device_train_batch_size: 64
per_device_eval_batch_size: 64
activation_checkpointing: false
eval_fraction: 0.015
eval_steps: 0.5
logging_steps: 50
save_strategy: "no"
