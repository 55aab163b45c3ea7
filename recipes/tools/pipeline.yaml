# morph-trl run tools
# Four-digit products asked in words, trained with the calculator and without. docs/components.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
task: multiplication
task_options: {test_size: 100}
stages:
  - sft: {name: calculator, config: sft.yaml}
  - eval: {name: with}
  - sft: {name: plain, config: sft.yaml, start_from: start, task_options: {calculator: false}}
  - eval: {name: without, against: with, task_options: {calculator: false}}
