"""What training and evaluation share: ranks, the run folder, metrics and signals."""
