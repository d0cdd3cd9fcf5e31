"""The `distributed.*` options."""

from dataclasses import dataclass, field
from typing import Any

from mempi.errors import require
from mempi.utils.checks import check_choice, check_range


@dataclass
class DistributedConfig:
    """How many ranks there are, where they meet, and how they share the guide."""

    strategy: str = "ddp"  # or zero2 or zero3
    num_processes: int | None = 1  # on each node; None: one for each GPU
    num_nodes: int = 1  # start the command on each, with its node_rank; submitit and torchrun need none of these four
    node_rank: int = 0  # this node's number, from 0
    main_address: str | None = None  # of node 0
    main_port: int | None = None  # on node 0
    players: int | None = None  # only this many ranks play episodes, where they share one back end; None: all
    timeout: float = 300.0  # seconds after which a silent rank counts as dead; a slow one is not silent
    gradient_checkpointing: bool = False  # in every pass: less memory, and more time
    recompute_long_passes: bool = True  # checkpointing where one prompt and its hints do not fit in a micro-batch
    offload: bool = False  # ZeRO: keep the optimiser's state in main memory
    zero: dict[str, Any] = field(default_factory=dict)  # added to DeepSpeed's zero_optimization

    def __post_init__(self) -> None:
        check_choice("distributed.strategy", self.strategy, ("ddp", "zero2", "zero3"))
        check_range(self, "distributed.", "num_processes num_nodes players timeout", 1, 10**6)
        check_range(self, "distributed.", "node_rank", 0, self.num_nodes - 1)
        check_range(self, "distributed.", "main_port", 1, 65535)
        require(self.strategy != "ddp" or not self.offload, "distributed.offload needs distributed=zero2 or zero3")

    @property
    def checkpoints_long_micro_batches(self) -> bool:
        """Under ZeRO-3 a recomputed layer is gathered again, so no rank may choose for itself."""
        return self.recompute_long_passes and self.strategy != "zero3"
