"""Thin helpers on TRL's trainers."""
