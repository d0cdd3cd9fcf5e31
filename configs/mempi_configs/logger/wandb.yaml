_target_: mempi_eval.wandb_tracker.WandbTracker
project: mempi
entity: null
group: null # null: the sweep's name, or the run folder's
tags: []
mode: auto # online, offline, or auto: online if there is a key
timeout: 60 # seconds to wait for the server, as a run starts and as it ends
