# morph-trl latent --config arithmetic/latent_scratch
# A small Llama from random weights answers three-step sums after four latents. Two minutes on one core; it gets
# about half of them right, which is no better than with no latents. docs/results.md has the figures.
architecture: llama
architecture_config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 4, vocab_size: 300}
output_dir: output/arithmetic-latent-scratch
task: arithmetic
task_options: {digits: 1, steps: 3, operators: "+-*", train_size: 20000, test_size: 1000}
curriculum_steps: 0.4
muon: true
learning_rate: 1.0e-2
warmup_steps: 20
weight_decay: 0.1
max_steps: 800
per_device_train_batch_size: 64
per_device_eval_batch_size: 64
activation_checkpointing: false
eval_fraction: 0.025
eval_steps: 0.5
logging_steps: 50
save_strategy: "no"
