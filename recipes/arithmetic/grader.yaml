# morph-trl run arithmetic/grader
# SFT on 64 gold rows, and then GRPO with the grader alone. docs/results.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: output/arithmetic-grader
task: arithmetic
task_options: {train_size: 6000, test_size: 1000}
batch_size: 250
activation_checkpointing: false
stages:
  - eval
  - sft: {config: sft.yaml, max_rows: 64, warmup_steps: 0}
  - eval
  - grpo:
      config: grpo.yaml
      max_steps: 240
      logging_steps: 20
      eval_fraction: 0.05
      eval_steps: 0.34
      num_generations_eval: 1
      per_device_eval_batch_size: 300
  - eval
