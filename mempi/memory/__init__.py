"""Memory systems, each behind the one `Memory` interface."""
