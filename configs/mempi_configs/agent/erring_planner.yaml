# A script that stands in for a slow agent on env=crafter. It reads and writes no tokens.
_target_: mempi_envs.crafter.planner.ErringPlanner
error_rate: 0.4 # of the turns in which no hint tells it what to do
seed: ${seed}
