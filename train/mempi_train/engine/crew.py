"""A team while it trains: its process group, and what its ranks hand each other."""

import gc
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate.state import AcceleratorState
from torch import distributed

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi_configs.schema import DistributedConfig
from mempi_eval.ranks.team import Team
from mempi_train.engine.plain import Engine
from mempi_train.engine.zero import ZeroEngine, forget_process_group

T = TypeVar("T")


@dataclass
class Crew:
    team: Team = field(default_factory=Team)
    options: DistributedConfig = field(default_factory=DistributedConfig)
    _engine: Engine | None = None

    def engine(self, guide: Guide, max_grad_norm: float, pass_tokens: int) -> Engine:
        if self.team.store and not distributed.is_initialized():
            self._join(guide.backbone.device)
        kind = Engine if self.options.strategy == "ddp" else ZeroEngine
        self._engine = kind(guide, self.team, self.options, max_grad_norm, pass_tokens)
        return self._engine

    def release(self) -> None:
        """Frees the last stage's memory, once nothing else refers to its guide."""
        if self._engine:
            self._engine.close()
            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()

    def pooled(self, items: Sequence[T]) -> list[T]:
        """Every rank's items, on every rank. Their tensors must be on the CPU."""
        if self.team.size == 1:
            return list(items)
        parts: list[Sequence[T]] = [()] * self.team.size
        distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def disband(self) -> None:
        """Afterwards the leader can train a baseline without waiting for anyone."""
        self.release()
        vllm = sys.modules.get("vllm.distributed.parallel_state")
        if vllm and vllm.model_parallel_is_initialized():
            # It has a process group even on one rank, remembers its subgroups, and hides the guide from the collector.
            vllm.cleanup_dist_env_and_memory()
        elif distributed.is_initialized() and self.team.store:
            distributed.destroy_process_group()
        else:
            return
        if self.options.strategy != "ddp":
            forget_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)
        for name in [*self._variables(), "ACCELERATE_USE_DEEPSPEED"]:
            os.environ.pop(name, None)

    @contextmanager
    def on_leader(self) -> Iterator[bool]:
        """Yields whether this is the leader; the others wait at the end until it is done."""
        yield self.team.leads
        self.team.gather(None)

    def _join(self, device: torch.device) -> None:
        team = self.team
        gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else ""
        gpus = list(filter(None, team.gather(gpu)))  # however long the others took to load their models
        require(len(set(gpus)) == len(gpus), "two ranks share a GPU; start fewer, or give guide.device=auto or cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or DeepSpeed would move the backbone to another GPU than the head's
        os.environ.update(self._variables())
        AcceleratorState._reset_state(reset_partial_state=True)
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.PrefixStore("collectives", team.store),
            rank=team.rank,
            world_size=team.size,
            timeout=timedelta(minutes=30),
        )

    def _variables(self) -> dict[str, str]:
        """Accelerate, DeepSpeed and vLLM read these. The group exists by then, so none connects to the address."""
        team = self.team
        local = torch.cuda.current_device() if torch.cuda.is_available() else team.local_rank
        numbers = {"RANK": team.rank, "WORLD_SIZE": team.size, "LOCAL_RANK": local, "MASTER_PORT": 29500}
        return {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in numbers.items()}}
