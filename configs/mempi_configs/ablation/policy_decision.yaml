# @package _global_
# The paper's policy gradient for the decision head.
algo: {decision: policy}
