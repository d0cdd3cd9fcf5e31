"""Planning a run: how its budget is shared among the stages, and what a later command adds to its folder."""
