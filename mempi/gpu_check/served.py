"""The time that a client of `mempi-serve` waits for an abstention."""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.gpu_check.processes import checkout_environment, failure, need_libraries
from mempi.gpu_check.random_guide import random_tokens
from mempi.gpu_check.setting import Setting
from mempi.gpu_check.table import OK, CannotRunError, Result
from mempi.sizing.peak_memory import Batch

TARGET_SECONDS = 0.030
REQUESTS = 20
LOOPBACK = "127.0.0.1"
KEY_VARIABLE = "MEMPI_GPU_CHECK_NO_KEY"  # never set, so that the server asks for no key
START_SECONDS = 600


def check_abstention(setting: Setting) -> Result:
    """The median of requests that are sent one at a time, each with a new prompt. Without a server, of `advise`."""
    guide = setting.guide
    tokens = setting.sizes.short_prompt
    tasks = [guide.tokenizer.decode(random_tokens(guide, tokens, seed)) for seed in range(REQUESTS)]
    folder = setting.scratch / "silent-guide"
    threshold, guide.threshold = guide.threshold, 1.0
    guide.save_pretrained(folder)
    in_process = statistics.median(_seconds(guide.advise, task) for task in tasks)
    guide.threshold = threshold
    del guide
    floor = setting.floors(Batch(1, tokens, 0, 0)).reading
    figures = f"{1e3 * in_process:.1f} ms in process, floor {1e3 * floor:.1f} (a prompt of {tokens:,} tokens)"
    try:
        need_libraries(["hydra-core", "fastapi", "httpx", "uvicorn"])
    except CannotRunError as error:
        raise CannotRunError(f"not served, as {error}; {figures}") from None

    setting.free_device()
    with _serving(folder, setting) as port, closing(HTTPConnection(LOOPBACK, port, timeout=START_SECONDS)) as client:
        served = statistics.median(_seconds(_ask, client, task) for task in tasks)
    result = Result(OK, f"{1e3 * served:.1f} ms served, {figures}")
    return setting.with_target(result, f"at most {1e3 * TARGET_SECONDS:.0f} ms", served <= TARGET_SECONDS)


def _seconds(call: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def _ask(client: HTTPConnection, task: str) -> None:
    client.request("POST", "/v1/guidance", json.dumps({"inputs": [{"task": task}]}).encode())
    response = client.getresponse()
    body = response.read().decode()
    require(response.status == 200, f"the server answered {response.status}: {body}")
    require(json.loads(body)["guidance"][0]["text"] is None, "the served guide spoke, though its threshold is 1")


@contextmanager
def _serving(guide: Path, setting: Setting) -> Iterator[int]:
    """Runs `mempi-serve` on loopback, and yields the port that the system gave it."""
    options = {
        "checkpoint": guide,
        "host": LOOPBACK,
        "port": 0,
        "device": setting.device,
        "dtype": setting.dtype,
        "api_key_env": KEY_VARIABLE,
    }
    command = [sys.executable, "-c", "from mempi_train.commands.cli import serve_main; serve_main()"]
    command += [f"{name}={value}" for name, value in options.items()]
    log_file = setting.scratch / "server.log"
    with log_file.open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=checkout_environment(), cwd=setting.scratch)
    try:
        yield _announced_port(server, log_file)
    finally:
        server.kill()
        server.wait()


def _announced_port(server: "subprocess.Popen[bytes]", log_file: Path) -> int:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        if announced := re.search(r"serving on http://\S+:(\d+)\s", log_file.read_text()):
            return int(announced[1])
        if server.poll() is not None:
            raise failure(log_file.read_text(), server.returncode)
        time.sleep(0.2)
    raise MempiError(f"the server did not start in {START_SECONDS} s")
