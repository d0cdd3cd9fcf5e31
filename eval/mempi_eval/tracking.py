"""`logger=files`, and the base class of any other logger."""

from mempi.runtime.metrics import Tracker

__all__ = ["Tracker"]
