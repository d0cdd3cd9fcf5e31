"""Runs mempi's own code on a real GPU, with random weights, and reads the peak from CUDA's allocator."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from shaped_model import shaped_model
from torch import nn

from mempi.models.freeing import free_memory
from mempi.sizing.shapes import Shape


@contextmanager
def real_gpu(shape: Shape, card_bytes: int, allowed_bytes: float) -> Iterator[str]:
    """Yields the name of a model that is made on the GPU as it loads.

    Batches are sized for a card of `card_bytes`. Torch runs out of memory where the process would take more than
    `allowed_bytes`, with CUDA's context and the allocator's gaps.
    """
    free_memory()
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()  # and other processes' memory, so the card must be idle
    torch.cuda.set_per_process_memory_fraction((allowed_bytes - context) / total)
    with shaped_model(shape, "cuda", card_bytes) as folder:
        yield folder


@contextmanager
def tracking(_: nn.Module) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the tensors' peak bytes since its last call."""

    def take_peak() -> int:
        peak = torch.cuda.max_memory_allocated()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        return peak

    take_peak()
    yield take_peak
