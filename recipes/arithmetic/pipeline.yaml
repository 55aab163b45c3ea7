# morph-trl run arithmetic
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
stages:
  - eval
  - sft: {config: sft.yaml}
  - eval
  - dpo: {config: dpo.yaml}
  - eval
  - grpo: {config: grpo.yaml}
  - eval
