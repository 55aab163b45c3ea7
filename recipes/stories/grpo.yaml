# accelerate launch recipes/grpo.py --config recipes/stories/grpo.yaml [--dataset_name stories.jsonl]
# The last stage of `morph-trl run stories`. docs/results.md has the hit rate to expect.
model_name_or_path: output/stories/5-dpo
task: stories
task_options: {max_words: 130}
output_dir: output/stories-grpo
activation_checkpointing: false
learning_rate: 3.0e-4
per_device_train_batch_size: 32
num_generations: 4
temperature: 0.7  # nearer the greedy text that is measured, so that its loops are seen and penalised
max_steps: 150
logging_steps: 10
