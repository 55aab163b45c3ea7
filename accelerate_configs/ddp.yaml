# accelerate launch --config_file accelerate_configs/ddp.yaml [--num_processes 8] recipes/sft.py
# Each process holds the whole model, and every feature works. With no GPU, the processes run on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # for CPUs too: without MPI, MULTI_CPU starts one process
num_processes: 2
