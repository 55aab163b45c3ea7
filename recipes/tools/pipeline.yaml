# morph-trl run tools
# Four-digit products asked in words, trained without the calculator and with it. docs/components.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
task: multiplication
task_options: {test_size: 100, seed: 1}
stages:
  - sft: {name: plain, config: sft.yaml, task_options: {calculator: false}}
  - eval: {name: without, task_options: {calculator: false}}
  - sft: {name: calculator, config: sft.yaml, start_from: start}
  - eval: {name: with, against: without}
