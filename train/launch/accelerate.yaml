# accelerate launch --config_file train/launch/accelerate.yaml -m mempi_train experiment=paper_alfworld
# This only starts the ranks. ZeRO and the precision are mempi's own options: distributed= and guide.dtype.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
