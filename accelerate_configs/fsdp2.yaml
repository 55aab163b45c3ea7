# accelerate launch --config_file accelerate_configs/fsdp2.yaml [--num_processes 8] recipes/sft.py
# Weights, gradients and optimizer state are sharded. Needs GPUs; docs/scaling.md says what works with it.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # with any other, the trainer's `save_model` writes nothing
  fsdp_cpu_ram_efficient_loading: false  # the launcher's default is true, which has not been tested
