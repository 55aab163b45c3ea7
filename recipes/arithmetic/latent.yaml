# accelerate launch recipes/latent.py
# A short run that suits a CPU, to try the trainer on a pretrained model. latent_words.yaml is the measured one.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: arithmetic
task_options: {digits: 1, steps: 3, operators: "+-*", train_size: 320}
output_dir: output/arithmetic-latent
answer_only: true
step_weight: 1.0
result_weight: 1.0
infonce_weight: 0.0
use_peft: true
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
per_device_train_batch_size: 16
max_steps: 20
logging_steps: 2
