"""PEAM: a fast module, with an adapter for each category of task, that acts in place of a slow agent."""
