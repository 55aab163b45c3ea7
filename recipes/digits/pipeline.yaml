# morph-trl run digits
# Six minutes on one thread, after the encoding. 91% of held-out digits are named right, and 11% with shuffled images.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: digits
stages:
  - sft: {config: sft.yaml}
  - eval
  - eval: {name: shuffled, task_options: {shuffled: true}}
