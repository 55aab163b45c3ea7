# morph-trl run arithmetic
# SFT on 128 gold rows, DPO on the model's own answers, then GRPO. Each raises held-out accuracy: see docs/results.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
task_options: {train_size: 6000, test_size: 1000}
batch_size: 250
activation_checkpointing: false
stages:
  - eval
  - sft: {config: sft.yaml, max_rows: 128, num_train_epochs: 2, logging_steps: 2}
  - eval
  - rounds:
      repeat: 1
      validation: 0.05
      mine: {limit: 800, samples: 16, max_new_tokens: 6}
      dpo: {config: dpo.yaml, loss_type: [sigmoid, sft], learning_rate: 5.0e-4, max_steps: -1, num_train_epochs: 1}
  - eval
  - grpo: {config: grpo.yaml}
  - eval
