"""The training stages and the `mempi-train` command."""
