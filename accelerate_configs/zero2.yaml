# accelerate launch --config_file accelerate_configs/zero2.yaml [--num_processes 8] recipes/sft.py
# Gradients and optimizer state are sharded. Needs `pip install deepspeed`; docs/scaling.md says what works with it.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard  # started on each machine, as multi_node.yaml is
