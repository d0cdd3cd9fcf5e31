"""Repeats a step of fixed shape as a CUDA graph, which starts its thousands of kernels in one call.

The CUDA calls in this file are untried: only `HostWaits` and the choice to capture are tested, on a CPU.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mempi.errors import first_line

log = logging.getLogger(__name__)

Step = Callable[[], None]

_ONE_CAPTURE_AT_A_TIME = threading.Lock()
_INDEXING = ("index", "index_put", "index_put_")


class HostWaits(TorchDispatchMode):
    """Notes in `operators` those that make the host wait for the device, which no graph can hold."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _reads_values(func, args) or _crosses_devices([args, kwargs, result]):
            self.operators.add(func.overloadpacket.__name__)
        return result


def _reads_values(func: Any, args: Any) -> bool:
    """Whether the operator's result, or its shape, depends on the numbers in a tensor."""
    if func.overloadpacket.__name__ in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _crosses_devices(values: Any) -> bool:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    # Kernels take a scalar on the CPU as a plain argument.
    return len({tensor.device for tensor in tensors if tensor.dim() and tensor.numel()}) > 1


class StepRepeater:
    """Repeats the steps of one model: as a graph on CUDA, and plainly elsewhere or if the model cannot be captured.

    A step takes no arguments, and keeps all that it reads and changes in tensors that stay where they are.
    """

    def __init__(self) -> None:
        self.is_tried = False
        self.obstacle: str | None = None  # why the model's step cannot be captured
        self.captures = 0

    def repeat(self, step: Step, device: torch.device) -> Iterator[None]:
        """Runs the step once for each item that is taken."""
        recorder = recorder_on(device)
        if recorder and not self.obstacle:
            with recorder.on_own_stream():  # libraries set up a stream's workspaces at their first use of it
                self._warm_up(step)
            yield
        if recorder and not self.obstacle:
            step = self._captured(step, recorder)
        while True:
            step()
            yield

    def _warm_up(self, step: Step) -> None:
        if self.is_tried:
            return step()
        with HostWaits() as waits:
            step()
        self.is_tried = True
        if waits.operators:
            self._give_up(f"its step waits for the GPU in {', '.join(sorted(waits.operators))}")

    def _captured(self, step: Step, recorder: "Recorder") -> Step:
        try:
            replay = recorder.capture(step)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture; the next batch tries again
            return step
        except RuntimeError as error:  # a capture runs no kernel, so the step's state is as it was
            self._give_up(first_line(error))
            return step
        self.captures += 1
        return replay

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        log.warning("the model will decode without a CUDA graph, which is several times slower: %s", obstacle)


class Recorder:
    """Captures one thread's graphs on one GPU. They run one after another, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._last_graph: torch.cuda.CUDAGraph | None = None  # it keeps the shared memory pool alive

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Runs the block on the stream that graphs are captured on, in order with the work around it."""
        usual_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual_stream)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            usual_stream.wait_stream(self._stream)

    def capture(self, step: Step) -> Step:
        """A function that replays the step's kernels. It is good until the next capture."""
        graph = torch.cuda.CUDAGraph()
        pool = self._last_graph.pool() if self._last_graph else None
        # Not `torch.cuda.graph`, which would hand the allocator's whole cache back before each batch of hints.
        with _ONE_CAPTURE_AT_A_TIME, self.on_own_stream():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._last_graph = graph
        return graph.replay


class _ThreadsRecorders(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Recorder] = {}


_RECORDERS = _ThreadsRecorders()


def recorder_on(device: torch.device) -> Recorder | None:
    """This thread's recorder for a CUDA device, and None for any other."""
    if device.type != "cuda":
        return None
    if device not in _RECORDERS.by_device:
        _RECORDERS.by_device[device] = Recorder(device)
    return _RECORDERS.by_device[device]
