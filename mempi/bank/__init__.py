"""The experience bank: trajectories in, hints out."""
