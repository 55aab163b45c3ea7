# accelerate launch --config_file accelerate_configs/cpu.yaml recipes/sft.py
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
use_cpu: true
