"""Runs mempi's own code as on a GPU, with fake tensors for weights, under torch's memory tracker.

Whatever comes from a weight is fake: it has a size and no numbers. Token ids, masks and indices stay real, so the code
that looks at them takes its usual path. Where it would look at a fake number, it gets a made-up one.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from shaped_model import END_TOKEN, shaped_model
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from mempi.guide import batching, logits
from mempi.guide.guide import Guide
from mempi.guide.tree_support import TreeSupport
from mempi.sizing.shapes import Shape

aten = torch.ops.aten
HINT_TOKENS = 3  # every sampled hint ends here, as a fake pass is slow


@contextmanager
def fake_gpu(shape: Shape, card_bytes: int) -> Iterator[str]:
    """Yields the name of a model that loads without weights. Inside, the CPU takes a CUDA GPU's settings."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    changes = {
        "transformers.PreTrainedModel.to": lambda model, *_: model,
        "mempi.guide.guide.scoring_tokens": lambda _: batching.GPU_SCORING_TOKENS,
        "mempi.guide.guide.Guide.trees": TreeSupport(float("inf"), dense=False),  # its trial needs real numbers
        "mempi.guide.guide.Guide.__init__": _faking(Guide.__init__, mode),
        "mempi.guide.sampling.FIXED_STEP_DEVICES": {"cpu"},
        "mempi.guide.token_loops.LOOK_EVERY": HINT_TOKENS - 1,
        "mempi.finetuning.engine.TREE_TOKENS": 2**31,  # a CPU's cap on a micro-batch
        "torch.optim.Adam": partial(torch.optim.Adam, foreach=True),  # its default on CUDA, which takes more memory
    }
    with ExitStack() as stack:
        folder = stack.enter_context(shaped_model(shape, "meta", card_bytes))
        for name, value in changes.items():
            stack.enter_context(patch(name, value))
        stack.enter_context(patch.dict(logits.CHUNK_NUMBERS, cpu=logits.CHUNK_NUMBERS["cuda"]))
        yield folder


@contextmanager
def tracking(model: nn.Module) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the peak bytes since its last call, the model's weights included."""
    tracker = _Tracker()
    tracker.track_external(model)
    with tracker:
        yield tracker.take_peak


class _Tracker(MemTracker):
    def __init__(self) -> None:
        super().__init__()
        self._draws = count(1)

    def __enter__(self) -> "_Tracker":
        super().__enter__()
        self._mod_tracker.__exit__()  # its statistics for each module refuse a second pass, and frozen weights
        return self

    def take_peak(self) -> int:
        gc.collect()
        self._draws = count(1)
        return self._peak_mem.pop(torch.device("cpu"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], FakeTensor):
            if func is aten._local_scalar_dense.default:
                return 0.5 if args[0].is_floating_point() else 1
            if func in (aten.searchsorted.Tensor, aten.argmax.default):  # sampling, or greedy decoding
                return self._tokens(func(*args, **kwargs or {}).shape)
            if func is aten.index.Tensor and args[1][0] is not None and args[1][0].dtype == torch.bool:
                args = args[0], args[1][0].nonzero(as_tuple=True)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _tokens(self, size: torch.Size) -> Tensor:
        ends = next(self._draws) % HINT_TOKENS == 0
        return torch.full(size, END_TOKEN) if ends else torch.randint(1, 200, size)


def _faking(initialise: Callable[..., None], mode: FakeTensorMode) -> Callable[..., None]:
    def initialise_and_fake(guide: Guide, *arguments: Any) -> None:
        initialise(guide, *arguments)
        _faked(guide, mode)  # the adapters and the head

    return initialise_and_fake


def _faked(model: nn.Module, mode: FakeTensorMode) -> nn.Module:
    fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, real in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if real not in fakes:
                with mode:
                    fake = torch.empty(real.shape, dtype=real.dtype, device="cpu")
                    fakes[real] = nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake
            setattr(module, name, fakes[real])
    return model
