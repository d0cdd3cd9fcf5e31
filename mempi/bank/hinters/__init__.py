"""The hinters, which turn episodes into a bank's hints."""
