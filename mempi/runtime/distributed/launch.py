"""Rank start-up: starts this node's other ranks, and lets none outlive a failure. Run as a program, it is a rank."""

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
from typing import Any, TypeVar

import cloudpickle

from mempi.errors import MempiError, describe, first_line, user_location
from mempi.runtime.distributed.options import DistributedConfig
from mempi.runtime.distributed.placement import LAUNCHER_VARIABLES, LOOPBACK, Placement, find_placement
from mempi.runtime.distributed.world import BEAT_SECONDS, World
from mempi.runtime.process import LOGGERS, error_message, importing_libraries, own_process

T = TypeVar("T")

Worker = Callable[[World], object]

_HOSTED_STORES: dict[int, Any] = {}  # by port


def run_on_ranks(options: DistributedConfig, main: Callable[[World], T], worker: Worker) -> T:
    """Runs `main` on rank 0 and `worker` on the others. Every rank returns `main`'s result, which JSON must hold."""
    place = find_placement(options)
    if place.size == 1 and options.strategy == "ddp":
        return main(World())
    with _own_environment():
        return _run_rank(options, place, main, worker)


def _run_rank(options: DistributedConfig, place: Placement, main: Callable[[World], Any], worker: Worker) -> Any:
    with _joined(options, place, worker) as world:
        result = None
        if world.is_main:
            result = main(world)
            world.dispatch("leave")
        else:
            for name in LOGGERS:
                logging.getLogger(name).setLevel(logging.WARNING)
            worker(world)
        return world.all_gather(result)[0]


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
def _joined(options: DistributedConfig, place: Placement, worker: Worker) -> Iterator[World]:
    import torch

    from mempi.models.gpus import usable_gpus

    children = dict[int, "subprocess.Popen[bytes]"]()
    if gpus := usable_gpus():
        torch.cuda.set_device(place.local_rank % gpus)
    threads = torch.get_num_threads()
    if place.children and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(threads // (place.children + 1), 1))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if place.address in (LOOPBACK, "localhost") and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, place = _job_store(place, options.timeout)
    world = World(store, place.rank, place.size, place.local_rank, options.players or 0)
    try:
        for offset in range(1, place.children + 1):
            child_place = replace(place, rank=place.rank + offset, local_rank=place.local_rank + offset, children=0)
            children[child_place.rank] = _start(options, child_place, worker)
        world.watch(children, options.timeout)
        yield world
        store.add("left", 1)
        if world.is_main:  # it holds the store, which the others must not lose while they read
            world.wait_until(lambda: store.add("left", 0) == world.size)
    except BaseException as error:
        expected = isinstance(error, MempiError | OSError | KeyboardInterrupt | SystemExit)
        if not expected:  # a peer's death shows first as an error in a collective
            time.sleep(3 * BEAT_SECONDS)
        earlier = world.failure
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        cause = describe(error) if user_location(error) else first_line(error)
        world.fail(f"rank {world.rank} was stopped" if stopped else f"rank {world.rank}: {cause}")
        time.sleep(2 * BEAT_SECONDS * (world.is_main and world.size > 1))
        if earlier and not stopped:
            raise MempiError(earlier) from error
        raise
    finally:
        world.leave()
        torch.set_num_threads(threads)
        for child in children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(1 if world.failure else 30)
            child.kill()
            child.wait()


def _job_store(place: Placement, timeout: float) -> tuple[Any, Placement]:
    """This job's own part of the ranks' store, and the placement with its port and job filled in.

    A store outlives a job, whose keys would mislead the next. Every launcher runs the same jobs in the same order, so
    each numbers them for itself.
    """
    from torch.distributed import PrefixStore

    try:
        store = _shared_store(place, timedelta(seconds=timeout))
        attempt = place.borrowed_store or "mempi"
        job = place.job or store.add(f"{attempt}/jobs/{place.rank}", 1)
    except (OSError, RuntimeError) as error:
        raise MempiError(f"the ranks cannot meet at {place.address}:{place.port}: {first_line(error)}") from error
    return PrefixStore(f"{attempt}/job-{job}", store), replace(place, port=store.port, job=job)


def _shared_store(place: Placement, timeout: timedelta) -> Any:
    from torch.distributed import TCPStore

    if place.rank != 0 or place.borrowed_store:
        return TCPStore(place.address, place.port, timeout=timeout)
    if not place.port:
        return _host_store(place.address, 0, timeout)
    # Another node may come to the next job first, so a store on an agreed port stays open between jobs.
    if place.port not in _HOSTED_STORES:
        _HOSTED_STORES[place.port] = _host_store(place.address, place.port, timeout)
    return _HOSTED_STORES[place.port]


def _host_store(address: str, port: int, timeout: timedelta) -> Any:
    from torch.distributed import TCPStore

    # On one node, nothing but loopback is listened on.
    listener = socket.create_server((LOOPBACK if address == LOOPBACK else "", port))
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _start(options: DistributedConfig, place: Placement, worker: Worker) -> "subprocess.Popen[bytes]":
    try:
        job = cloudpickle.dumps((options, place, worker))  # which takes closures, and functions from a notebook
    except Exception as error:
        raise MempiError(
            f"what was passed from Python cannot be sent to another rank ({first_line(error)}); create clients and "
            "locks inside your function, define it in a module, or start the script with torchrun"
        ) from error
    # In a session of its own, so that Ctrl-C reaches rank 0 alone, which then saves with the others.
    child = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, start_new_session=True)
    assert child.stdin
    with child.stdin as pipe:
        pickle.dump(sys.path, pipe)
        pipe.write(job)
    return child


def _serve_as_child() -> None:
    sys.path[:] = pickle.load(sys.stdin.buffer)  # from the parent's own pipe
    with importing_libraries():
        options, place, worker = pickle.load(sys.stdin.buffer)
    # A scheduler may signal every process. Whether the run then ends is for the parent to decide.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    own_process()
    try:
        _run_rank(options, place, worker, worker)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if error_message(error) is None or os.environ.get("HYDRA_FULL_ERROR"):
            raise
        sys.exit(1)  # rank 0 tells the user


if __name__ == "__main__":
    _serve_as_child()
