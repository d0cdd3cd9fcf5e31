"""The command line, and what `mempi-export`, `mempi-serve` and `mempi-feedback` do."""
