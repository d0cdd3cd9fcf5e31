"""`env=command`: a program in any language plays each episode. It reads a JSON request, and prints a JSON result."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from threading import Event, Lock
from typing import IO, Any

from mempi.errors import MempiError, require
from mempi.rollout.faults import FaultError, kind_in_output
from mempi.rollout.own_loop.base import OwnLoopRollout
from mempi.rollout.ray.calls import RayCalls
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.timed_call import Raised
from mempi.types import Task
from mempi.utils.background import DaemonThreads
from mempi.utils.secrets import hide_secrets, secrets_in
from mempi.utils.supervisor import SupervisedProcess

MAX_OUTPUT_BYTES = 64 * 2**20
MAX_OBJECTS = 1000  # the last that were printed, among which an earlier result is looked for
POLL_SECONDS = 0.1
LAST_BYTES = 2**14  # of standard error; secrets are hidden in these before they are cut to LAST_CHARS
LAST_CHARS = 1000
LAST_LINES = 4  # of standard error; in a Python traceback they reach back to the file and line


class CommandError(FaultError):
    """The program failed, or printed no result."""


class CommandRollout(OwnLoopRollout):
    """`command` is a line or a list of words, run without a shell, here or on the nodes of `cluster`.

    Other options are `OwnLoopRollout`'s.
    """

    forwards_to = OwnLoopRollout
    option = "env.command"

    def __init__(self, command: str | Sequence[Any], cluster: Cluster | None = None, **options: Any) -> None:
        super().__init__(**options)
        words = command_words(command)
        on_node = partial(_run_on_node, words)
        self._runs = RayCalls(cluster, self.option, on_node, self._timeout) if cluster else _Runs(words)

    def call(self, task: Task, hint: str | None, seed: int, temperature: float) -> "Future[Any]":
        shown = {"id": task.id, "goal": task.goal, "observation": task.observation, "data": task.data}
        try:
            request = json.dumps({"task": shown, "hint": hint, "seed": seed, "temperature": temperature})
        except (TypeError, ValueError) as error:
            raise MempiError(f"the data of task {task.id} cannot be sent to a command as JSON: {error}") from error
        return self._runs.submit(request)

    def close(self) -> None:
        self._runs.close()


class _Runs:
    """The runs of a program on this machine."""

    def __init__(self, words: list[str]) -> None:
        require(shutil.which(words[0]), f"env.command: {words[0]} is not a program")
        self._words = words
        self._secrets = secrets_in(words)  # a program may repeat one, with nothing to show that it is a key
        self._threads = DaemonThreads()
        self._alive: set[SupervisedProcess] = set()
        self._starting = Lock()

    def submit(self, request: str) -> "Future[Any]":
        abandoned = Event()
        future = self._threads.submit(partial(self._run, request, abandoned))
        future.add_done_callback(lambda _: abandoned.set())
        return future

    def close(self) -> None:
        self._threads.close()
        with self._starting:
            for program in list(self._alive):
                program.stop()

    def _run(self, request: str, abandoned: Event) -> Any:
        # Files, since a pipe would block a program that does not read its request, or that prints a lot.
        try:
            with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
                stdin.write(f"{request}\n".encode())
                stdin.seek(0)
                if status := self._wait_for_exit(abandoned, stdin, out, errors):
                    cause = f"exit status {status}; {_last_words(errors, self._secrets)}"
                    raise CommandError(cause, kind_in_output(_end_of(errors)))
                return _result(out, self._secrets)
        except Exception as error:
            return Raised(error)

    def _wait_for_exit(self, abandoned: Event, stdin: IO[bytes], out: IO[bytes], errors: IO[bytes]) -> int:
        with self._starting:
            program = SupervisedProcess(self._words, stdin=stdin, stdout=out, stderr=errors)
            self._alive.add(program)
        try:
            status = None
            while status is None and not abandoned.is_set():
                with suppress(subprocess.TimeoutExpired):
                    status = program.process.wait(POLL_SECONDS)
                if sum(os.fstat(file.fileno()).st_size for file in (out, errors)) > MAX_OUTPUT_BYTES:
                    raise CommandError(f"it printed more than the limit of {MAX_OUTPUT_BYTES // 2**20} MiB")
            return status or 0
        finally:
            program.stop()
            self._alive.discard(program)


def _run_on_node(words: list[str], request: str) -> Any:
    with closing(_Runs(words)) as runs:
        return runs.submit(request).result()


def command_words(command: str | Sequence[Any]) -> list[str]:
    """A line is split as a shell would split it."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise MempiError(f"env.command: {error}") from error
    require(words, "env.command is empty")
    return words


def _result(out: IO[bytes], secrets: Collection[str]) -> Any:
    """The whole output, or else its last line, since agents log to standard output too."""
    out.seek(0)
    text = out.read().decode("utf-8-sig", errors="replace").strip()
    with suppress(RecursionError, ValueError):
        return json.loads(text)
    earlier_lines, _, last_line = text.rpartition("\n")
    try:
        result = json.loads(last_line)
    except (RecursionError, ValueError):
        shown = hide_secrets(last_line[:LAST_BYTES], secrets)
        raise CommandError(f"its last line of output is not JSON: {shown!r:.100}") from None
    # A bare number after a result may be a count or an exit status.
    if not isinstance(result, dict) and (earlier := _last_scored_object(earlier_lines)):
        require(
            earlier["score"] == result and "success" not in earlier,
            f"env.command printed a result with the score {earlier['score']!r:.40} and then {last_line:.40}, so it is "
            'unclear which counts. End the output with one JSON object, such as {"score": 1}, and send the rest to '
            "standard error",
        )
    return result


def _last_scored_object(text: str) -> dict[str, Any] | None:
    """The last JSON object that starts a line and has a score."""
    decoder = json.JSONDecoder()
    for opening in reversed(list(re.finditer(r"^\{", text, re.MULTILINE))[-MAX_OBJECTS:]):
        with suppress(RecursionError, ValueError):
            printed, _ = decoder.raw_decode(text, opening.start())
            if "score" in printed:
                return dict(printed)
    return None


def _end_of(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - LAST_BYTES, 0))
    return errors.read().decode(errors="replace")


def _last_words(errors: IO[bytes], secrets: Collection[str]) -> str:
    text = hide_secrets(_end_of(errors), secrets)[-LAST_CHARS:]
    lines = [line.strip() for line in text.splitlines() if line.strip(" ^~")]
    return f"it last said: {' | '.join(lines[-LAST_LINES:])}" if lines else "it said nothing on standard error"
