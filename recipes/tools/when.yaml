# morph-trl run tools/when
# SFT shows both calling the calculator and answering directly, at random. GRPO then learns from reward alone to call it
# for hard products, and not for those by 1 or 10. docs/results.md has the figures.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: output/tools-when
task: multiplication
task_options: {easy_share: 0.5, call_share: 0.5, test_size: 100}
activation_checkpointing: false
stages:
  - sft: {config: sft.yaml, max_rows: 800}
  - eval: {name: easy, task_options: {easy_share: 1}}
  - eval: {name: hard, task_options: {easy_share: 0}}
  - grpo:
      reward_funcs: [task, tool_call_penalty]
      reward_weights: [1, 2]  # a call costs 0.5, so that a direct answer is worth trying
      tools: [calculator]
      max_tool_calling_iterations: 1
      num_generations: 4
      per_device_train_batch_size: 64
      learning_rate: 1.0e-4
      max_steps: 40
      logging_steps: 5
  - eval: {name: easy, task_options: {easy_share: 1}}
  - eval: {name: hard, task_options: {easy_share: 0}}
