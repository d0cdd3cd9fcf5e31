"""Freeing a model that is no longer needed, so that the next one has its room. This module does not import torch."""

import gc
import sys
import weakref
from typing import Any


def free_memory() -> None:
    """Frees the models that nothing refers to, and empties the device's cache.

    Checkpointed layers and tracebacks make reference cycles, in which a model would stay until some later collection.
    """
    if "torch" in sys.modules:
        gc.collect()
        empty_device_cache()


def empty_device_cache() -> None:
    """Hands back to the GPU what torch keeps of freed tensors."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()


def drop_model(owner: object, name: str) -> None:
    """Frees the model in the cached property `name`, if it is loaded. The property loads it again on next use."""
    if name not in vars(owner):
        return
    weights = [weakref.ref(weight) for weight in vars(owner).pop(name).parameters()]
    if any(weight() is not None for weight in weights):
        gc.collect()  # only then, as it takes a tenth of a second or more
    empty_device_cache()


def is_releasable(llm: Any) -> bool:
    """Whether it is a local language model that no agent plays with."""
    return getattr(llm, "releasable", False) is True


def keep_loaded(llm: Any) -> None:
    """Marks a language model as an agent's own, which `release` leaves alone."""
    if is_releasable(llm):
        llm.releasable = False


def release(llm: Any) -> None:
    """Frees a local language model until its next use. An agent's own stays, and so does any other kind of model."""
    if is_releasable(llm):
        llm.close()
