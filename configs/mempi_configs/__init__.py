"""The Hydra tree, the dataclasses that hold its defaults, and the code that builds objects from it."""
