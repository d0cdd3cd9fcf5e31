"""ParamMem, a small model that writes reflections for a problem, and ParamAgent, which tries again with them."""
