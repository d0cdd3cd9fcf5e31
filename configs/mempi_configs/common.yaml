# Shared by mempi-train and mempi-eval.
hydra: # mempi keeps its own run folder and log
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs/sweeps
    subdir: .
  callbacks:
    sweep_table: {_target_: mempi_eval.sweeps.SweepTable}
    sweep_record: {_target_: mempi_configs.sweep_record.HideSecrets}
