# morph-trl run arithmetic/rounds
# SFT on 64 gold rows, and then rounds of DPO on the model's own right and wrong answers. docs/results.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: output/arithmetic-rounds
task: arithmetic
task_options: {train_size: 6000, test_size: 1000}
batch_size: 250
activation_checkpointing: false
stages:
  - eval
  - sft: {config: sft.yaml, max_rows: 64, warmup_steps: 0}
  - eval
  - rounds:
      repeat: 4
      validation: 0.05
      mine: {limit: 1000, samples: 16, max_new_tokens: 6}
      dpo: {loss_type: [sigmoid, sft], learning_rate: 5.0e-4, per_device_train_batch_size: 16, num_train_epochs: 1}
  - eval
