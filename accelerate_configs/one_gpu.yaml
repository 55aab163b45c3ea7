# accelerate launch --config_file accelerate_configs/one_gpu.yaml recipes/sft.py
# Precision is left out on purpose: the trainer picks bf16 or fp16 for the card.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
gpu_ids: "0"
