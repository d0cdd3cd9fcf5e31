# @package _global_
# Each step trains on its own groups alone, and no critic chooses the hints.
algo: {on_policy: true}
