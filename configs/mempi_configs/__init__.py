"""The Hydra tree, and the dataclasses that check it."""
