# On each machine, with its own rank, from a folder that all of them share:
# accelerate launch --config_file accelerate_configs/multi_node.yaml --main_process_ip FIRST_MACHINE --machine_rank 0 recipes/sft.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # on all the machines together
main_process_ip: 127.0.0.1
main_process_port: 29500
