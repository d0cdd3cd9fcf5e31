"""The `torch.distributed` process group, which exists only while the ranks train together."""

import gc
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate.state import AcceleratorState
from torch import distributed

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.runtime.distributed.options import DistributedConfig
from mempi.runtime.distributed.world import World
from mempi_train.engines.ddp import DdpEngine
from mempi_train.engines.zero import ZeroEngine, forget_process_group

T = TypeVar("T")


@dataclass
class ProcessGroup:
    """Makes each stage's engine, and joins the group when the first is needed."""

    world: World = field(default_factory=World)
    options: DistributedConfig = field(default_factory=DistributedConfig)
    _engine: DdpEngine | None = None

    def make_engine(self, guide: Guide, max_grad_norm: float, micro_batch_tokens: int) -> DdpEngine:
        """All ranks call it together."""
        if self.world.store and not distributed.is_initialized():
            self._join(guide.backbone.device)
        kind = DdpEngine if self.options.strategy == "ddp" else ZeroEngine
        self._engine = kind(guide, self.world, self.options, max_grad_norm, micro_batch_tokens)
        return self._engine

    def free_engine(self) -> None:
        """Frees the last stage's memory, once nothing else refers to its guide."""
        if self._engine:
            self._engine.close()
            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()

    def all_gather(self, items: Sequence[T]) -> list[T]:
        """Every rank's items, on every rank. Their tensors must be on the CPU."""
        if self.world.size == 1:
            return list(items)
        parts: list[Sequence[T]] = [()] * self.world.size
        distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def close(self) -> None:
        """Afterwards rank 0 can train a baseline without waiting for anyone."""
        self.free_engine()
        vllm = sys.modules.get("vllm.distributed.parallel_state")
        if vllm and vllm.model_parallel_is_initialized():
            # It has a process group even on one rank, remembers its subgroups, and hides the guide from the collector.
            vllm.cleanup_dist_env_and_memory()
        elif distributed.is_initialized() and self.world.store:
            distributed.destroy_process_group()
        else:
            return
        if self.options.strategy != "ddp":
            forget_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)
        for name in [*self._variables(), "ACCELERATE_USE_DEEPSPEED"]:
            os.environ.pop(name, None)

    def _join(self, device: torch.device) -> None:
        world = self.world
        gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else ""
        gpus = list(filter(None, world.all_gather(gpu)))  # however long the others took to load their models
        require(len(set(gpus)) == len(gpus), "two ranks share a GPU; start fewer, or give guide.device=auto or cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or DeepSpeed would move the backbone to another GPU than the head's
        os.environ.update(self._variables())
        AcceleratorState._reset_state(reset_partial_state=True)
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.PrefixStore("collectives", world.store),
            rank=world.rank,
            world_size=world.size,
            timeout=timedelta(minutes=30),
        )

    def _variables(self) -> dict[str, str]:
        """Accelerate, DeepSpeed and vLLM read these. The group exists by then, so none connects to the address."""
        world = self.world
        local = torch.cuda.current_device() if torch.cuda.is_available() else world.local_rank
        numbers = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": local, "MASTER_PORT": 29500}
        return {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in numbers.items()}}
