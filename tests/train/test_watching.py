"""What a run tells whoever watches it."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from types import SimpleNamespace

import pytest
from helpers import read_jsonl
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from mempi.runtime.live_view import LiveView
from mempi.utils import progress
from mempi.utils.spending import SpendingMeter
from mempi_train.rl.hint_warnings import SIGNS, HintWarnings


def estimates(monkeypatch, finishing_times):
    """Each time left that would be shown, beside the true one."""
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(progress, "time", clock)
    work = progress.Progress("work", len(finishing_times))
    for now in finishing_times:
        clock.monotonic = lambda now=now: now
        work.advance()
        if left := work.seconds_left():
            yield left, finishing_times[-1] - now


@pytest.mark.parametrize(
    "times",
    [
        pytest.param([30 + 0.5 * n for n in range(200)], id="after a slow start"),
        pytest.param([20 + 10 * (n // 32) + 0.001 * n for n in range(320)], id="in bursts"),
        pytest.param([14, 28, *(40 + 0.5 * n for n in range(238))], id="after two early ones"),
    ],
)
def test_the_time_left_can_be_believed(times, monkeypatch):
    shown = [(left, true) for left, true in estimates(monkeypatch, times) if true > 15]
    assert shown and all(0.4 < left / true < 2.5 for left, true in shown)


@pytest.mark.parametrize("name", SIGNS)
def test_a_lasting_sign_is_warned_of_once_and_one_bad_step_is_not(name, caplog):
    watch = HintWarnings()
    for step, value in enumerate([0, 0, 1, 0, 0, 0, None, 0, 0]):
        watch("reinforce", step, {name: value})
    assert not caplog.records
    for step in range(9, 20):
        watch("reinforce", step, {name: 1.0})
    assert len(caplog.records) == 1


def test_the_view_shows_stage_two_and_a_hint_stays_text():
    meter = SpendingMeter(max_cost=5)
    meter.add(100, 20, 1.25)
    view = LiveView(["first", "second"], meter)
    view.begin("second")
    sample = {"task": "long " * 100, "hint": "[/red] \x1b[2Jgo\nwest", "reward": 1.0}
    view("reinforce", 3, {"reward": 0.5, "success_speak": 0.75, "success_abstain": None, "samples": [sample]})
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(view)
    text = captured.get()
    assert "part 2 of 2" in text and "reward 0.50, success with a hint 0.75" in text and "cost 1.25 of 5" in text
    assert "[/red] [2Jgo west" in text and "\x1b" not in text
    assert max(map(cell_len, text.splitlines())) <= 80


@pytest.mark.parametrize("columns", [120, pytest.param(80, marks=pytest.mark.variant)])
def test_a_run_on_a_terminal(columns):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    options = "experiment=smoke", "output_dir=out", "memories=[none,distilled,mempi]", "algo.steps=6"
    variables = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = [sys.executable, "-m", "mempi_train", *options]
    with subprocess.Popen(command, env={**variables, "TERM": "xterm"}, **streams) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(screen, 65536):
                shown += chunk
    os.close(screen)
    during, _, after = Text.from_ansi(shown.decode().replace("\r\n", "\n")).plain.partition("Verdict")
    assert run.returncode == 0, during
    assert "part 3 of 4" in during and "success with a hint" in during
    assert "of 4" not in after and shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back
    table = after.partition("results: ")[0]
    assert "speak rate" in table and max(map(cell_len, table.splitlines())) <= min(columns, 100)

    validations = [line for line in read_jsonl("out/metrics.jsonl") if line["stage"] == "validation"]
    followed = {tuple(sample["task_id"] for sample in line["samples"]) for line in validations}
    assert len(validations) > 1 and len(followed) == 1 and all(followed)
