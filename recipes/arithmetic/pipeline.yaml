# morph-trl run arithmetic
# Four to six minutes on two cores. Held-out accuracy rises from about 21% to about 70%, nearly all of it in SFT.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
task_options: {train_size: 6000, test_size: 1000}
batch_size: 250
activation_checkpointing: false
stages:
  - eval
  - sft: {config: sft.yaml, max_rows: 128, num_train_epochs: 2}
  - eval
  - rounds:
      repeat: 1
      validation: 0.05
      mine: {limit: 800, samples: 16, max_new_tokens: 6}
      dpo: {loss_type: [sigmoid, sft], learning_rate: 5.0e-4, per_device_train_batch_size: 16, num_train_epochs: 1}
  - eval
  - grpo: {config: grpo.yaml}
  - eval
