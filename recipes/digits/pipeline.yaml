# morph-trl run digits
# RESULT
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: digits
stages:
  - sft: {config: sft.yaml}
  - eval
  - eval: {name: shuffled, task_options: {shuffled: true}}
