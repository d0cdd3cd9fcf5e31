"""Ray on this machine alone, under a supervisor. Run as a program, this file is that Ray's head node."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mempi.errors import MempiError
from mempi.rollout.ray.internals import LOOPBACK_ONLY, without_dashboard
from mempi.utils.supervisor import SupervisedProcess

HEAD = (sys.executable, "-P", "-m", __name__)
READY = b"ready at "
OBJECT_STORE_BYTES = 256 * 2**20  # only a large observation passes through it, briefly


@contextmanager
def local_node(program: Sequence[str] = HEAD) -> Iterator[str]:
    """Runs a node on loopback, and gives the address that it has announced. Leaving kills all its processes."""
    # Ray would run its workers, and so the episodes, at a lower priority than the rest of the machine.
    variables = {**os.environ, **LOOPBACK_ONLY, "RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    with tempfile.TemporaryFile() as errors:
        node = SupervisedProcess(
            program, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        )
        output = node.process.stdout
        assert output
        try:
            announced = next((line for line in output if line.startswith(READY)), None)
            if not announced:
                errors.seek(0)
                last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise MempiError(
                    f"Ray did not start on this machine ({last_line}). Mend that, or give a cluster's "
                    "rollout.ray_address, or rollout.executor=local"
                )
            yield announced.removeprefix(READY).decode().strip()
        finally:
            node.stop()
            output.close()


def announce_and_stay(address: str) -> None:
    """The end of a node's program. The supervisor stops it."""
    print(READY.decode() + address, flush=True)
    while True:
        signal.pause()


def _run_head() -> None:
    import ray

    with without_dashboard():
        # mempi reserves no CPUs, and Ray would start an idle process for each.
        context = ray.init(
            "local",
            num_cpus=1,
            num_gpus=0,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
        )
    announce_and_stay(context.address_info["gcs_address"])


if __name__ == "__main__":
    _run_head()
