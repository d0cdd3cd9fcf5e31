"""Shell and database tasks."""
