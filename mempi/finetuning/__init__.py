"""Gradient steps on a guide's backbone, for the training stages and for the baselines that train a model."""
