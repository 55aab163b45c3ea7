# morph-trl run constraints
# GRPO teaches the model to keep to rules on length, format and words, with no gold answer. docs/results.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
task: constraints
batch_size: 125
stages:
  - eval
  - grpo: {config: grpo.yaml}
  - eval
