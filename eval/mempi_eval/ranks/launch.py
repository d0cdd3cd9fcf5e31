"""Forms the team: starts this node's other ranks, and lets none outlive a failure. As a program, it is a rank."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from mempi.errors import MempiError, first_line
from mempi_configs.schema import RunConfig
from mempi_eval.command import importing_libraries, prepare_process, reporting_errors
from mempi_eval.ranks.placement import LAUNCHER_VARIABLES, LOOPBACK, Placement, find_placement
from mempi_eval.ranks.team import BEAT_SECONDS, Team

log = logging.getLogger(__name__)

Job = Callable[[Any, Team], None]


def run_on_ranks(config: RunConfig, lead: Job, follow: Job) -> None:
    place = find_placement(config.distributed)
    if place.size == 1 and config.distributed.strategy == "ddp":
        return lead(config, Team())
    with _own_environment(), _team(config, place, follow) as team:
        (lead if team.leads else follow)(config, team)


@contextmanager
def _own_environment() -> Iterator[None]:
    """A launcher's variables would make every trainer and worker in the process look for the other ranks."""
    before = dict(os.environ)
    for name in before:
        if name in LAUNCHER_VARIABLES or name.startswith(
            ("ACCELERATE_", "PMI_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_")
        ):
            del os.environ[name]
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _team(config: RunConfig, place: Placement, follow: Job) -> Iterator[Team]:
    import torch

    options = config.distributed
    children = dict[int, "subprocess.Popen[bytes]"]()
    if torch.cuda.is_available():
        torch.cuda.set_device(place.local_rank % torch.cuda.device_count())
    threads = torch.get_num_threads()
    if place.children and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(threads // (place.children + 1), 1))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if place.address in (LOOPBACK, "localhost") and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, port = _store(place, options.timeout)
    team = Team(store, place.rank, place.size, place.local_rank, options.players or 0)
    try:
        for offset in range(1, place.children + 1):
            its = replace(place, rank=place.rank + offset, local_rank=place.local_rank + offset, port=port, children=0)
            children[its.rank] = _start(config, its, follow)
        team.watch(children, options.timeout)
        yield team
        if team.leads:
            team.order("leave")
        team.gather(None)
        store.add("left", 1)
        if team.leads:  # it holds the store, which the others must not lose while they read
            team.wait_until(lambda: store.add("left", 0) == team.size)
    except BaseException as error:
        expected = isinstance(error, MempiError | OSError | KeyboardInterrupt | SystemExit)
        if not expected:  # a peer's death shows first as an error in a collective
            time.sleep(3 * BEAT_SECONDS)
        earlier = team.failure
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        team.fail(f"rank {team.rank} was stopped" if stopped else f"rank {team.rank}: {first_line(error)}")
        time.sleep(2 * BEAT_SECONDS * (team.leads and team.size > 1))
        if earlier and not stopped:
            raise MempiError(earlier) from error
        raise
    finally:
        team.leave()
        torch.set_num_threads(threads)
        for child in children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(1 if team.failure else 30)
            child.kill()
            child.wait()


def _store(place: Placement, timeout: float) -> tuple[Any, int]:
    from torch.distributed import PrefixStore, TCPStore

    patience = timedelta(seconds=timeout)
    try:
        if place.rank == 0 and not place.borrowed_store:
            # On one node, nothing but loopback is listened on.
            listener = socket.create_server((LOOPBACK if place.address == LOOPBACK else "", place.port))
            port = listener.getsockname()[1]
            hosting: dict[str, Any] = {
                "is_master": True,
                "wait_for_workers": False,
                "master_listen_fd": listener.detach(),
            }
            return TCPStore(place.address, port, timeout=patience, **hosting), port
        store = TCPStore(place.address, place.port, timeout=patience)
    except (OSError, RuntimeError) as error:
        raise MempiError(f"the ranks cannot meet at {place.address}:{place.port}: {first_line(error)}") from error
    return PrefixStore(place.borrowed_store, store) if place.borrowed_store else store, place.port


def _start(config: RunConfig, place: Placement, follow: Job) -> "subprocess.Popen[bytes]":
    # In a session of its own, so that Ctrl-C reaches rank 0 alone, which then saves with the others.
    child = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, start_new_session=True)
    assert child.stdin
    with child.stdin as pipe:
        pickle.dump(sys.path, pipe)
        pickle.dump((config, place, follow), pipe)
    return child


def _serve_as_child() -> None:
    sys.path[:] = pickle.load(sys.stdin.buffer)  # from the parent's own pipe
    with importing_libraries():
        config, place, follow = pickle.load(sys.stdin.buffer)
    # A scheduler may signal every process. Whether the run then ends is for the parent to decide.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    prepare_process()
    with reporting_errors(quiet=True), _team(config, place, follow) as team:
        follow(config, team)


if __name__ == "__main__":
    _serve_as_child()
