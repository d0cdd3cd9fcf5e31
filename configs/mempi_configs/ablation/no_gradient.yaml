# @package _global_
# Hindsight alone: the hints of successes are imitated, and no reward is in the loss.
algo: {imitate_only: true}
