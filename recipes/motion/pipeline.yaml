# morph-trl run motion
# About five minutes on one thread. The direction of 99% of held-out clips is right, and of 51% when their frames are shuffled.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: motion
stages:
  - sft: {config: sft.yaml}
  - eval
  - eval: {name: shuffled, task_options: {shuffled: true}}
