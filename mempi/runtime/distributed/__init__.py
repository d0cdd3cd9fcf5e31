"""Several processes as one run. Rank 0 alone writes files and logs, and dispatches work to the other ranks."""
