"""A team while it trains: its process group, and what its ranks hand each other."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate.state import AcceleratorState
from torch import distributed

from mempi.guide.guide import Guide
from mempi_configs.schema import DistributedConfig
from mempi_eval.ranks.team import Team
from mempi_train.engine.plain import Engine

T = TypeVar("T")


@dataclass
class Crew:
    team: Team = field(default_factory=Team)
    options: DistributedConfig = field(default_factory=DistributedConfig)

    def engine(self, guide: Guide, max_grad_norm: float) -> Engine:
        if self.team.store and not distributed.is_initialized():
            self._join(guide.backbone.device)
        if self.options.strategy == "ddp":
            return Engine(guide, self.team, self.options, max_grad_norm)
        from mempi_train.engine.zero import ZeroEngine

        return ZeroEngine(guide, self.team, self.options, max_grad_norm)

    def pooled(self, items: Sequence[T]) -> list[T]:
        """Every rank's items, on every rank. Their tensors must be on the CPU."""
        if self.team.size == 1:
            return list(items)
        parts: list[Sequence[T]] = [()] * self.team.size
        distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def disband(self) -> None:
        """Afterwards the leader can train a baseline without waiting for anyone."""
        if distributed.is_initialized() and self.team.store:
            distributed.destroy_process_group()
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
        team.gather(None)  # however long the others took to load their models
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
