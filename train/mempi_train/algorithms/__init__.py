"""The RL algorithms, one to a file. `base.py` is the interface."""
