defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.express.TextworldExpress
game: twc # or cookingworld, coin, mapreader, arithmetic, sorting, simonsays, peckingorder
params: {} # the game's own, as in +env.params.numLocations=1
train_games: 200 # different games from each fold, up to 1,000
validation_games: 40
test_games: 120
max_steps: null # 50, or the length of the longest gold path if that is more
cache_dir: outputs/textworld # the chosen games and their gold paths
workers: 0 # one JVM plays all episodes at once; each worker would start its own
