"""Small helpers that know nothing of guides or episodes."""
