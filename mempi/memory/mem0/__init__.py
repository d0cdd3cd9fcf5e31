"""Mem0, with its prompt for small models."""
