"""Rollouts for an agent that runs its own loop: mempi calls a function or a command once for each episode."""
