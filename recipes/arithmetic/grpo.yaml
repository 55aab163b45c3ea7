# accelerate launch recipes/grpo.py [--model_name_or_path output/arithmetic-sft]
# Rewards the right answer. The reward is that of samples, less the penalty, so it lies below greedy accuracy.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
output_dir: output/arithmetic-grpo
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
reward_funcs: [task, truncation_penalty]  # the grader alone would let it ramble after the answer
scale_rewards: mean  # keeps learning the problems that it seldom solves
num_generations: 32  # most are identical, and are computed once
per_device_train_batch_size: 512
max_completion_length: 6
learning_rate: 3.0e-4
max_steps: 130
logging_steps: 10
