"""Harbor's task folders, the format of Terminal-Bench."""
