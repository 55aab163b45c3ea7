# morph-trl run motion
# RESULT
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: motion
stages:
  - sft: {config: sft.yaml}
  - eval
  - eval: {name: shuffled, task_options: {shuffled: true}}
