"""The chat endpoints that a config names, so that each can be tried before anything is paid for."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from mempi.errors import MempiError
from mempi.llm.endpoint import Endpoint
from mempi.utils.spending import SpendingMeter
from mempi_configs.schema import Plugin

TARGETS = ("mempi.llm.endpoint.Endpoint", "mempi.agents.react.ReactAgent")


def endpoints_in(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Plugin]]:
    """Each one's dotted key, and the options that `Endpoint` takes."""
    taken = inspect.signature(Endpoint).parameters
    for name, node in options.items():
        if isinstance(node, dict) and node.get("_target_") in TARGETS:
            yield f"{prefix}{name}", {key: value for key, value in node.items() if key in taken}
        elif isinstance(node, dict):
            yield from endpoints_in(node, f"{prefix}{name}.")


def check_endpoint(label: str, node: Plugin, meter: SpendingMeter | None = None) -> None:
    """Sends it one tiny request."""
    try:
        Endpoint(**node, meter=meter).check()
    except MempiError as error:
        raise type(error)(f"{label}: {error}") from error
