"""A guide over HTTP."""
