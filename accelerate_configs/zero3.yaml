# accelerate launch --config_file accelerate_configs/zero3.yaml [--num_processes 8] recipes/sft.py
# The weights are sharded too. Needs `pip install deepspeed`; docs/scaling.md says what works with it.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_save_16bit_model: true  # without it, the trainer saves shards and no model
  deepspeed_multinode_launcher: standard  # started on each machine, as multi_node.yaml is
