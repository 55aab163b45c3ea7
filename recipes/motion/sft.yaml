# accelerate launch recipes/sft.py
# video_module learns which way a shape moves, in generated MP4 clips.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
task: motion
output_dir: output/motion-sft
components: {video_module: {size: 56, frames: 4}}
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 1.0e-3
warmup_steps: 5
per_device_train_batch_size: 16
num_train_epochs: 1
eval_fraction: 0.1
eval_strategy: epoch
