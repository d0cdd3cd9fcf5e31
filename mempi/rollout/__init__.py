"""Playing episodes. `base.py` is the interface, `gym/` and `own_loop/` implement it, and `scheduler.py` drives it."""
