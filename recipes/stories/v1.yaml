# morph-trl run stories/v1 [--data stories.jsonl]
# After `morph-trl run stories`: its GRPO stage again, with the reward that does not penalise stuffing or repetition.
# Expect more stuffing and repetition.
model_name_or_path: output/stories/5-dpo
output_dir: output/stories-v1
task: stories
task_options: {max_words: 130, reward: v1}
stages:
  - grpo: {config: grpo.yaml}
  - eval: {batch_size: 100}
