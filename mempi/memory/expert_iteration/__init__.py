"""Expert iteration, the control for Stage 2's objective."""
