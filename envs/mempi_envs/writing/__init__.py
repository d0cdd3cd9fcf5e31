"""Writing tasks, scored against a rubric that the agent never sees."""
