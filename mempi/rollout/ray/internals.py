"""What Ray has no public option for. Each patch lasts for one block, and raises if Ray has dropped the name."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

# `on_loopback`, for a process that has yet to import Ray. Despite its name, it holds on Linux too.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def on_loopback() -> AbstractContextManager[Any]:
    """Ray would swap 127.0.0.1 for the machine's outward address, which it finds by opening a socket to 8.8.8.8."""
    return patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def without_dashboard() -> AbstractContextManager[Any]:
    """With the dashboard and usage statistics off, its process would still start and query cloud metadata services."""
    return patch("ray._private.node.Node.start_api_server")


def without_crash_handler() -> AbstractContextManager[Any]:
    """Ray's native handler would print a stack dump on SIGTERM, which for mempi is an orderly stop."""
    return patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
