# @package _global_
# The bank stays as it was collected.
algo: {hindsight: false}
