strategy: ddp
num_processes: 1 # on each node; null: one for each GPU
num_nodes: 1 # start the command on each, with its node_rank; submitit and torchrun need none of these four
node_rank: 0
main_address: null # of node 0
main_port: null
players: null # only this many ranks play episodes, where they share one back end; null: all
timeout: 300 # seconds after which a silent rank counts as dead; a slow one is not silent
gradient_checkpointing: false
recompute_long_passes: true # checkpointing where one prompt and its hints do not fit in a pass
offload: false # ZeRO: keep the optimiser's state in main memory
zero: {} # added to DeepSpeed's zero_optimization
