"""Memory-as-a-Tool: lesson files that a model keeps by its own calls."""
