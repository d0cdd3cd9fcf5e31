"""Several processes as one run. Rank 0 leads: it alone writes files and logs, and hands work to the others."""
