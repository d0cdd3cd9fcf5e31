"""Submitting, and the batch script, with shell scripts in place of SLURM's commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import need_module, variant
from processes import wait_for

SCRIPT = Path(__file__).parents[2] / "train/launch/train.sbatch"


@pytest.fixture
def install(monkeypatch):
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")

    def install(**programs):
        for name, code in programs.items():
            Path("bin", name).write_text(f"#!/bin/bash\n{code}\n")
            Path("bin", name).chmod(0o755)

    return install


def submit(*options):
    command = [sys.executable, "-m", "mempi_train", "--multirun", "hydra/launcher=slurm", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("option", "wanted"),
    [("nodes=2", {"--nodes=2", "--mem=400GB"}), variant("mem_per_gpu=60G", {"--mem-per-gpu=60G"})],
)
def test_the_preset_asks_for_memory_and_a_refusal_is_one_message(option, wanted, install):
    need_module("submitit")
    install(srun="", sbatch='cp "$1" script; echo "sbatch: error: Invalid account" >&2; exit 1')
    said = submit(f"hydra.launcher.{option}")
    assert "error: sbatch refused the job (sbatch: error: Invalid account)" in said
    asked = {line.split()[1] for line in Path("script").read_text().splitlines() if line.startswith("#SBATCH")}
    assert asked >= {*wanted, "--ntasks-per-node=1", "--gpus-per-node=8", "--signal=USR2@300", "--open-mode=append"}
    assert sum(each.startswith("--mem") for each in asked) == 1


@pytest.mark.parametrize(("present", "missing"), [("sbatch", "srun"), ("srun", "sbatch")])
def test_a_missing_command_is_named(present, missing, install, monkeypatch):
    install(**{present: ""})
    monkeypatch.setenv("PATH", str(Path("bin").resolve()))
    assert f"no {missing} on PATH" in submit()


@pytest.fixture
def job(install, monkeypatch):
    """Starts the script. Its task takes a moment to save on SIGTERM, and ends by itself once `end` holds a status."""
    task = """trap 'sleep 0.2; echo saved >> events; exit 130' TERM
        echo $$ > draft; mv draft pid
        until [ -s end ]; do sleep 0.05; done; exit "$(cat end)"
    """
    install(
        srun='"$@" & wait $!',
        scancel='[ "$2" = 7 ] && kill -s "${1#--signal=}" "$(cat pid)"',
        scontrol='if [ "$1" = show ]; then echo node0; else echo "$@" >> events; fi',
        **{"mempi-train": task},
    )
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Path("events").touch()
    started = []

    def start(restarts=0):
        started.append(subprocess.Popen(["bash", SCRIPT], env={**os.environ, "SLURM_RESTART_COUNT": str(restarts)}))
        wait_for(Path("pid").exists)
        return started[0]

    yield start
    Path("end").write_text("1")
    started[0].wait(30)


@pytest.mark.parametrize(("restarts", "events"), [(0, "saved\nrequeue 7\n"), (20, "saved\n")])
def test_before_the_time_limit_the_run_saves_and_is_then_requeued(restarts, events, job):
    (asked,) = (line for line in SCRIPT.read_text().splitlines() if line.startswith("#SBATCH --signal=B:"))
    shell = job(restarts)
    shell.send_signal(signal.Signals["SIG" + asked.split(":")[1].split("@")[0]])
    assert shell.wait(30) == bool(restarts) and Path("events").read_text() == events


def test_a_cancelled_job_waits_for_the_save_and_is_not_requeued(job):
    shell = job()
    shell.terminate()
    os.kill(int(Path("pid").read_text()), signal.SIGTERM)
    shell.wait(30)
    assert Path("events").read_text() == "saved\n"


@pytest.mark.parametrize("status", [0, 3])
def test_a_run_that_ends_gives_the_job_its_status(status, job):
    shell = job()
    Path("end").write_text(str(status))
    assert shell.wait(30) == status and not Path("events").read_text()
