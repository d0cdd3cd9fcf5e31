"""Memory-R1, with the TRL trainer that it alone uses."""
