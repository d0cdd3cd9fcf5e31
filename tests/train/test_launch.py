"""Several jobs in one launch, as in a sweep, on real ranks that meet on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DOORS, read_jsonl

TORCHRUN = Path(sys.executable).parent / "torchrun"
THREE_JOBS = """
from mempi.runtime.distributed.launch import run_on_ranks
from mempi.runtime.distributed.options import DistributedConfig

for job in range(3):
    def main(world):
        return world.all_gather(job)

    def worker(world):
        world.all_gather(job)
        list(world.jobs())

    print(run_on_ranks(DistributedConfig(timeout=60), main, worker))
"""


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def output_of(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.terminate()  # torchrun passes this on to its ranks
    assert process.returncode == 0 and "Traceback" not in output, output
    return output


def start(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def test_a_sweep_under_torchrun_runs_every_job(port):
    launcher = [TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    sweep = ["-m", "mempi_eval", "--multirun", *DOORS, "split=all", "seed=0,1", "output_dir=sweep"]
    output = output_of(start(*launcher, *sweep))
    jobs = list(Path("sweep").glob("*seed*/episodes.jsonl"))
    assert [len(read_jsonl(job)) for job in jobs] == [20, 20], output
    assert output.count("report: sweep/merged/report.html") == 1, output


def test_nodes_that_meet_at_an_agreed_port_run_several_jobs(port):
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    nodes = [start(sys.executable, "-c", THREE_JOBS, RANK=rank, **meeting) for rank in "01"]
    try:
        for node in nodes:
            assert output_of(node).splitlines()[-3:] == ["[0, 0]", "[1, 1]", "[2, 2]"]
    finally:
        for node in nodes:
            node.kill()
