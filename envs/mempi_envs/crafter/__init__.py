"""Crafter, an open world, played through a library of skills."""
