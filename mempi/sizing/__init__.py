"""How much GPU memory a run takes, worked out from a model's sizes without loading it."""
