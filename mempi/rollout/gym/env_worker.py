"""The program in a worker process: it holds one suite and one environment, and answers calls, a JSON line each.

It may run under an interpreter that has neither mempi nor torch: it loads mempi's packages from where they lie.
"""

import base64
import json
import logging
import os
import sys
import traceback
from importlib.util import module_from_spec, spec_from_file_location
from logging.handlers import BufferingHandler
from typing import Any

BYTES = "$bytes"
FLAGS = ("name", "deterministic", "needs_screening", "is_stream", "note")
METHODS = ("solution", "kind", "check", "fingerprint", "measure")


def encode(message: object) -> bytes:
    """A message as one JSON line. Bytes become base64, arrays become lists, and other objects become strings."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return {BYTES: base64.b64encode(value).decode()}
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(message, default=plain, skipkeys=True).encode() + b"\n"


def decode(line: bytes) -> Any:
    """The message in a line from `encode`, with its bytes restored."""
    return json.loads(line, object_hook=lambda found: base64.b64decode(found[BYTES]) if BYTES in found else found)


class Host:
    """The calls that a worker process answers."""

    def __init__(self) -> None:
        self._suite: Any = None
        self._env: Any = None

    def open(self, spec: dict[str, Any]) -> dict[str, Any]:
        """Builds the suite from its config, and returns its flags, its optional hooks and the warnings it logged."""
        from mempi.utils.hooks import provides

        heard = BufferingHandler(capacity=1000)
        logging.getLogger("mempi_envs").addHandler(heard)
        self._suite = suite = _build(spec)
        flags = {name: getattr(suite, name) for name in FLAGS if hasattr(suite, name)}
        methods = [name for name in METHODS if provides(suite, name)]
        return {"flags": flags, "methods": methods, "warnings": [record.getMessage() for record in heard.buffer]}

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls one of the suite's methods by name."""
        return getattr(self._suite, method)(*arguments)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Starts an episode, making the environment on first use."""
        if self._env is None:
            self._env = self._suite.make_env()
        return self._env.reset(seed=seed, options=options)

    def step(self, action: str) -> Any:
        """Gymnasium's five results of taking the action."""
        return self._env.step(action)

    def leave(self) -> Any:
        """Ends the episode of an environment on a replica, and returns the sites that it may have changed."""
        return self._env.leave()

    def close(self) -> None:
        """Closes the environment, if one was made."""
        if self._env is not None:
            self._env.close()


def _build(node: Any) -> Any:
    from mempi.utils.imports import locate

    if not (isinstance(node, dict) and "_target_" in node):
        return node
    options = {name: _build(value) for name, value in node.items() if name != "_target_"}
    return locate("env._target_", node["_target_"])(**options)


def _serve(packages: dict[str, str], path: list[str]) -> None:
    # Whatever the environment prints, or reads, must not touch the line to the scheduler.
    calls = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = path or [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
    for name, file in packages.items():
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    from mempi.errors import MempiError
    from mempi.rollout.faults import cause_of, fault_kind_of

    host = Host()
    for line in calls:
        method, *arguments = decode(line)
        try:
            reply = encode(["value", getattr(host, method)(*arguments)])
        except MempiError as error:
            reply = encode(["refusal", str(error)])
        except Exception as error:
            if os.environ.get("HYDRA_FULL_ERROR"):
                traceback.print_exc()
            reply = encode([fault_kind_of(error), cause_of(error)])
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
