"""This process's connection to Ray."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from mempi.errors import MempiError, first_line, require
from mempi.rollout.ray.internals import on_loopback, without_crash_handler
from mempi.rollout.ray.local_node import local_node

log = logging.getLogger(__name__)

LOOPBACK = ("127.0.0.1", "localhost", "::1")
KNOCK_SECONDS = 10.0


def is_connected() -> bool:
    """Whether `ray.init` has been called in this process."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster at `address`, or else to a new Ray on this machine. The caller's own connection is left open."""
    import ray

    if is_connected():
        current = ray.get_runtime_context().gcs_address
        require(
            address in (None, current),
            f"this process is already connected to Ray at {current}; leave out rollout.ray_address to use that cluster",
        )
        yield
        return
    with ExitStack() as stack:
        if not address:
            log.info("starting Ray on this machine")
            address = stack.enter_context(local_node())
        stack.callback(ray.shutdown)
        _connect(address)
        yield


def _connect(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:  # Ray itself would keep trying for minutes
        socket.create_connection((host, int(port)), KNOCK_SECONDS).close()
    except OSError as error:
        raise MempiError(
            f"nothing answers at rollout.ray_address={address} ({first_line(error)}). Start the cluster with "
            "`ray start --head`, or leave the address out to run Ray on this machine"
        ) from error
    verbose = bool(os.environ.get("HYDRA_FULL_ERROR"))
    with _keeping_sigterm(), without_crash_handler(), on_loopback() if host in LOOPBACK else nullcontext():
        try:
            ray.init(address, log_to_driver=verbose, logging_level=logging.INFO if verbose else logging.CRITICAL)
        except Exception as error:
            raise MempiError(
                f"cannot join Ray at {address}: {first_line(error.__cause__ or error)} This machine must be one of its "
                f"nodes (`ray start --address={address} --num-cpus=0`), with the same Python, Ray and token"
            ) from error


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler with one that exits before a checkpoint is saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
