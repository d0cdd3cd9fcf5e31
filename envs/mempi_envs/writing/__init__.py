"""Writing tasks, scored by what the agent never sees: a rubric, or a reader's taste."""
