# @package _global_
# No beam search adds candidates where the guide repeats hints that have failed.
algo: {search: false}
