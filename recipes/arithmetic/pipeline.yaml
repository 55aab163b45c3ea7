# morph-trl run arithmetic
# Four to six minutes on two cores. Held-out accuracy rises from about 21% to about 70%, nearly all of it in SFT.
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
