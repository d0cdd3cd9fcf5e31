"""Frozen agents."""
