"""WebArena on several deployments of its sites. `browser_env` runs in the workers, and the rest in the driver."""
