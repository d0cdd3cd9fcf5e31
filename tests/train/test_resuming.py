import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import variant
from helpers import config, read_jsonl
from safetensors.torch import load_file

from mempi import MempiError
from mempi.finetuning.engine import Engine
from mempi.runtime.metrics import MetricsLog
from mempi_train.launching import run_training
from mempi_train.rl import checkpoints, experience

RUN = ["experiment=smoke", "memories=[]", "algo.steps=6", "algo.save_every=2", "algo.validate_every=3"]

# Forks after the imports, so that each start is quick and every kill lands in the work.
KILLED_TEN_TIMES = """
import os, random, signal, sys, time
from contextlib import suppress
from pathlib import Path
from helpers import config
from mempi_train.launching import run_training
from helpers import tiny_guide

tiny_guide().save_pretrained("warm-up")  # the libraries load much on first use

def steps_done():
    logs = list(Path().glob("cut/metrics.jsonl")) or list(Path().glob("cut-stages/.distilling-*/metrics.jsonl"))
    with suppress(OSError):
        return sum(path.read_text().count("\\n") for path in logs)
    return 0

def run(name, kill_at=None):
    settings = config(*sys.argv[1:], f"output_dir={name}", f"stage_dir={name}-stages")
    if not (child := os.fork()):
        run_training(settings)
        os._exit(0)
    if kill_at:
        while steps_done() < kill_at and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.1))
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

rng = random.Random(0)
assert run("whole") == 0
print([run("cut", 1 + 2 * number + rng.randrange(2)) for number in range(10)] + [run("cut")])
"""


def smoke(folder, *overrides):
    run_training(config(*RUN, f"output_dir={folder}", f"stage_dir={folder}-stages", *overrides))


def outcome(run, step=6):
    tensors = load_file(f"{run}/checkpoints/step-{step:06d}/trainer.safetensors")
    steps = [
        (row["stage"], row["step"], row.get("reward"), row.get("loss")) for row in read_jsonl(f"{run}/metrics.jsonl")
    ]
    exported = Path(run, "guide/adapter_model.safetensors").read_bytes()
    return {name: tensor.tolist() for name, tensor in tensors.items()}, steps, exported


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    smoke(folder)
    return outcome(folder)


def signal_during(monkeypatch, owner, method, call, number):
    plain, calls = getattr(owner, method), []

    def interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return plain(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)


def test_killed_at_ten_random_moments(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = [*RUN, "algo.steps=14", "algo.save_every=1", "distill.epochs=2", "checkpoints.distill_every=3"]
    said = subprocess.check_output([sys.executable, "-c", KILLED_TEN_TIMES, *options], text=True)
    assert json.loads(said.splitlines()[-1]) == [-signal.SIGKILL] * 10 + [0]
    assert outcome("cut", 14) == outcome("whole", 14)


@pytest.mark.parametrize(("call", "saved"), [(2, "cut-stages/.distilling-*/state.*"), (5, "cut/checkpoints/*01")])
def test_ctrl_c_in_an_update_finishes_it_and_saves(call, saved, uninterrupted, monkeypatch):
    signal_during(monkeypatch, Engine, "step", call, signal.SIGINT)  # Stage 1 has four steps
    with pytest.raises(KeyboardInterrupt):
        smoke("cut")
    assert list(Path().glob(saved))
    smoke("cut")
    assert outcome("cut") == uninterrupted


def test_a_schedulers_own_handler_runs_after_the_save(uninterrupted, monkeypatch):
    seen = []
    before = signal.signal(signal.SIGUSR2, lambda *_: seen.append(max(Path("cut/checkpoints").iterdir()).name))
    signal_during(monkeypatch, experience, "plan_groups", 3, signal.SIGUSR2)
    try:
        smoke("cut")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert seen == ["step-000001"] and outcome("cut") == uninterrupted


def stop_after(step, monkeypatch, *overrides):
    def log(self, stage, at, values, plain=MetricsLog.log):
        plain(self, stage, at, values)
        if (stage, at) == ("reinforce", step):
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(MetricsLog, "log", log)
        smoke("cut", *overrides)


@pytest.mark.parametrize("name", ["trainer.safetensors", variant("trainer.json"), variant("adapter_model.safetensors")])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, uninterrupted, monkeypatch, caplog):
    stop_after(5, monkeypatch)
    path = Path("cut/checkpoints/step-000004", name)
    path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    smoke("cut")
    assert "step-000004" in caplog.text and outcome("cut") == uninterrupted


def test_a_checkpoint_of_a_newer_format_is_left_alone(monkeypatch):
    stop_after(5, monkeypatch)
    Path("cut/checkpoints/step-000004/trainer.json").write_text('{"format": 2}')
    with pytest.raises(MempiError, match="a newer mempi"):
        smoke("cut")
    assert Path("cut/checkpoints/step-000004").exists()


def test_a_full_disk_loses_no_earlier_checkpoint(uninterrupted, monkeypatch):
    stop_after(4, monkeypatch, "checkpoints.keep=1")
    before = sorted(Path("cut/checkpoints").iterdir())

    def full(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints, "write_tensors", full)
        smoke("cut", "checkpoints.keep=1")
    assert sorted(Path("cut/checkpoints").iterdir()) == before
    smoke("cut")
    assert outcome("cut") == uninterrupted


def test_a_write_that_fails_inside_safetensors_is_a_plain_error():
    program = """
import resource, signal, torch
from pathlib import Path
from mempi.utils.files import write_tensors
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_tensors(Path("big"), {"a": torch.zeros(9999)})
"""
    said = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True, check=False).stderr
    assert "MempiError: cannot write in" in said and not list(Path().iterdir())
