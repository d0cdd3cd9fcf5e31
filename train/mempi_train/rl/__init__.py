"""Stage 2: reinforcement learning on the agent's success. Start with `trainer.py`."""
