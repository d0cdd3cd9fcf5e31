"""Which rank this process is, by what started it: torchrun or Accelerate, submitit, or the user."""

import os
from dataclasses import dataclass

from mempi.errors import require
from mempi.runtime.distributed.options import DistributedConfig
from mempi.utils.seeding import derive_seed

LOOPBACK = "127.0.0.1"
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    """A process's place among the ranks."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = LOOPBACK
    port: int = 0
    children: int = 0  # the ranks after this one, which it starts itself
    borrowed_store: str | None = None  # a prefix in the launcher's own store, if that already has the port
    job: int | None = None  # its number among the jobs that have met in that store, such as a sweep's


def find_placement(options: DistributedConfig) -> Placement:
    """Reads a launcher's variables if there are any, and otherwise the options."""
    given = os.environ
    if int(given.get("WORLD_SIZE", 1)) > 1 and all(name in given for name in ("RANK", "MASTER_ADDR", "MASTER_PORT")):
        restarts = given.get("TORCHELASTIC_RESTART_COUNT", "0")
        return Placement(
            rank=int(given["RANK"]),
            size=int(given["WORLD_SIZE"]),
            local_rank=int(given.get("LOCAL_RANK", 0)),
            address=given["MASTER_ADDR"],
            port=int(given["MASTER_PORT"]),
            borrowed_store=f"mempi-{restarts}" if given.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None,
        )
    each = options.num_processes or _gpus()
    launchers = options.num_nodes
    number = options.node_rank
    on_node = 0
    address = options.main_address
    port = options.main_port
    if given.get("SUBMITIT_EXECUTOR"):
        from submitit import JobEnvironment

        job = JobEnvironment()
        launchers = job.num_tasks
        number = job.global_rank
        on_node = job.local_rank
        address = address or (job.hostnames[0] if job.num_nodes > 1 else LOOPBACK)
        port = port or 20_000 + derive_seed(job.job_id) % 10_000  # below the ports that the kernel hands out
    require(launchers == 1 or (address and port), "several nodes need distributed.main_address and main_port")
    return Placement(number * each, launchers * each, on_node * each, address or LOOPBACK, port or 0, each - 1)


def _gpus() -> int:
    from mempi.models.gpus import usable_gpus  # it imports torch

    return max(usable_gpus(), 1)
