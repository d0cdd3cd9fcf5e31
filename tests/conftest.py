import gc
import logging
import os
import shutil
import signal
import socket
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from endpoints import FakeEndpoint
from hypothesis import settings

from mempi.runtime.process import LOGGERS
from mempi.utils.supervisor import SupervisedProcess
from mempi_envs.terminal.mariadb import SEARCH_PATH
from mempi_envs.web.browser import find_browser
from mempi_envs.web.hosted import outage

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared" / "data"


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through torch and transformers


def need(present, what):
    """Skips on a machine that lacks something, but never in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def variant(*values):
    """A case that adds little to the test's others for its time. Only `make test-all` runs it."""
    return pytest.param(*values, marks=pytest.mark.variant)


def need_module(name):
    need(find_spec(name), f"the extra that has {name}")


@pytest.fixture(scope="session")
def alfworld_data():
    need(find_spec("alfworld"), "the alfworld extra")
    need((SHARED / "alfworld").is_dir(), "ALFWorld games in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def textworld_extra():
    need(find_spec("textworld"), "the textworld extra")


@pytest.fixture(scope="session")
def embedding_extra():
    need(find_spec("sentence_transformers"), "the embedding extra")


@pytest.fixture(scope="session")
def data():
    need(SHARED.is_dir(), "benchmark files in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def sandbox():
    need(shutil.which("bwrap") and shutil.which("fakeroot-sysv"), "bubblewrap and fakeroot")


@pytest.fixture(scope="session")
def mariadb():
    need(find_spec("pymysql") and shutil.which("mariadbd", path=SEARCH_PATH), "MariaDB and the terminal extra")


@pytest.fixture(scope="session")
def browser():
    need(find_spec("browsergym") and find_browser(), "Chromium and the web extra")


@pytest.fixture(scope="session")
def second_python(browser):
    python = Path(__file__).parents[1] / ".venv-webarena" / "bin" / "python"
    need(python.exists(), "the interpreter that `make webarena` sets up")
    return str(python)


@pytest.fixture
def endpoint(monkeypatch):
    need(find_spec("openai"), "the openai extra")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with FakeEndpoint() as server:
        yield server


@pytest.fixture
def real_server():
    """`transformers serve`: its address and its model."""
    need_module("openai")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model, program = "HuggingFaceTB/SmolLM2-135M-Instruct", str(Path(sys.executable).with_name("transformers"))
    server = SupervisedProcess(
        [program, "serve", model, "--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    )
    try:
        while outage(f"http://127.0.0.1:{port}/health"):
            assert server.process.poll() is None
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1", model
    finally:
        server.stop()


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _quick_charts(request, monkeypatch):
    """Drawing is a fifth of a tiny run. The tests of the report, and every command in a process of its own, draw."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("mempi_eval.report.charts._draw", lambda *_: "<svg></svg>")
        monkeypatch.setattr("mempi_eval.report.learning_chart._draw", lambda *_: "<svg></svg>")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in LOGGERS:  # a command's handlers hold a closed stream
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
