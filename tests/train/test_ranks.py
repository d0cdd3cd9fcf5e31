"""Real ranks, as processes that meet on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ranked
import torch
import watched_training
from conftest import need_module, variant
from helpers import DOORS, ON_POLICY, Doors, read_jsonl, shake, tiny_guide
from safetensors.torch import load_file
from updates import without_short_cuts

from mempi import Guide
from mempi.models.tiny import tiny_model, tiny_tokenizer

BIN, TESTS = Path(sys.executable).parent, Path(__file__).parents[1]
SMOKE = ["experiment=smoke", "output_dir=run"]
FEW = "memories=[none,mempi_forced]"
LONG = [*SMOKE, FEW, "algo.steps=100000", "algo.save_every=100000", "algo.validate_every=100000"]
TWO = ["distributed=ddp", "distributed.num_processes=2"]


@pytest.fixture(autouse=True)
def _one_thread_each(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(TESTS))


def start(*command):
    return subprocess.Popen([BIN / command[0], *command[1:]], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    try:
        out, said = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status and "Traceback" not in said, said
    return out + said


def wait_for_stage_two(process):
    metrics = Path("run/metrics.jsonl")
    while not (metrics.exists() and '"reinforce"' in metrics.read_text()):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    need_module("deepspeed")
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(TESTS)}
    subprocess.run([sys.executable, TESTS / "ranked.py"], cwd=folder, env=environment, check=True, timeout=400)
    return folder


@pytest.mark.parametrize("case", [case for case in ranked.CASES if "bfloat16" not in case])
def test_two_ranks_give_the_weights_of_one_process(case, on_two_ranks):
    with without_short_cuts():
        expected = ranked.trained(case)
    start = dict(shake(tiny_guide(**ranked.CASES[case][2])).named_parameters())
    assert max((expected[name] - weight).abs().max() for name, weight in start.items()) > 5e-5
    for rank in (0, 1):
        found = load_file(on_two_ranks / f"{case}.{rank}")
        torch.testing.assert_close(found.pop("norms"), expected["norms"], atol=0, rtol=1e-3)
        assert max((weight - expected[name]).abs().max() for name, weight in found.items()) <= 1e-5


@pytest.mark.parametrize("case", ["zero2 bfloat16", "zero3 bfloat16"])
def test_two_ranks_in_bfloat16_are_as_near_to_float32_as_one_process(case, on_two_ranks):
    """ZeRO-3 sums in another order, so it cannot round as one process does. It must not round worse."""
    exact = ranked.trained(case, dtype="float32")
    trained = [name for name in exact if "lora_" in name]

    def errors(found):
        momentum = (found["momentum"] - exact["momentum"]).norm() / exact["momentum"].norm()
        return torch.stack([momentum, torch.cat([(found[n] - exact[n]).abs().flatten() for n in trained]).mean()])

    rounding = errors(ranked.trained(case))
    assert 0 < rounding[0] < 0.08  # so a gradient that is a quarter off cannot pass
    for rank in (0, 1):
        assert (errors(load_file(on_two_ranks / f"{case}.{rank}")) <= 1.5 * rounding).all()


@pytest.mark.parametrize(
    ("strategy", "memories"),
    [variant("ddp", FEW), variant("zero2", "memories=[all]"), ("zero3", "memories=[mempi,memory_r1]")],
)
def test_smoke_runs_through_to_an_export(strategy, memories):
    need_module("deepspeed")
    for part in (tiny_model(), tiny_tokenizer()):  # loaded as a real model is, which ZeRO-3 would interfere with
        part.save_pretrained("outputs/base")
    options = memories, f"distributed={strategy}", "distributed.num_processes=2", "guide.model=outputs/base"
    options += (f"algo.max_staleness={int(strategy == 'zero3')}",)  # the pipeline, where it is hardest
    said = finish(start("mempi-train", *SMOKE, *options))
    assert said.count("guide: run/guide") == 1 and sorted(path.name for path in Path().iterdir()) == ["outputs", "run"]
    steps = [row["step"] for row in read_jsonl("run/metrics.jsonl") if row["stage"] == "reinforce"]
    saved, state = (
        Guide.from_pretrained("run/checkpoints/step-000002"),
        "run/checkpoints/step-000002/trainer.safetensors",
    )
    assert steps == [1, 2] and all(weight.any() for weight in saved.trainable_weights().values())
    assert all(
        torch.equal(weight, load_file(state)[f"backbone/{n}"]) for n, weight in saved.trainable_weights().items()
    )


def test_two_launchers_act_as_two_nodes_and_every_rank_has_work_in_each_stage(endpoint, monkeypatch):
    where = ["distributed.num_nodes=2", "distributed.main_address=127.0.0.1", f"distributed.main_port={free_port()}"]
    nodes = []
    for node in (1, 0):
        monkeypatch.setenv("OPENAI_API_KEY", f"node-{node}")
        options = [*endpoint.options, f"distributed.node_rank={node}", "hinter=llm", "hinter.model.name=tiny"]
        # A whole batch would fit in one pass, and without replay only the policy's loss can occupy a rank.
        options += ["collect.source=explore", "algo.micro_batch_tokens=100000", "algo.imitation_weight=0", ON_POLICY]
        nodes.append(start("python", TESTS / "watched_training.py", *SMOKE, FEW, *where, *options))
    for node in nodes:
        said = finish(node)
        assert all(f"worked in {stage}" in said for stage in watched_training.STAGES.values())
    # Every stage has as many tasks for one rank as for the other. Rank 0 also checks the endpoint, unmetered.
    assert endpoint.keys.count("Bearer node-0") - 1 == endpoint.keys.count("Bearer node-1") > 0
    assert json.loads(Path("run/results.json").read_text())["usage"]["requests"] == len(endpoint.requests) - 1


def test_on_two_ranks_the_default_learner_shares_its_work_and_learns():
    rows = [f"{task},{hint}" for task in Doors().task_ids("train") for hint in "xyy"]
    Path("hints.csv").write_text("\n".join(["task,hint", *rows]))
    options = [*DOORS, "guide=tiny", 'guide.prompt.template="{task}"', "guide.prompt.max_hint_tokens=3", "memories=[]"]
    options += ["bank=hints.csv", "distill.epochs=20", "distill.learning_rate=5e-3", "algo.steps=10", "output_dir=run"]
    options += ["distributed.num_nodes=2", "distributed.main_address=127.0.0.1", f"distributed.main_port={free_port()}"]
    nodes = [start("python", TESTS / "watched_training.py", *options, f"distributed.node_rank={n}") for n in (1, 0)]
    for node in nodes:
        said = finish(node)
        assert all(f"worked in {stage}" in said for stage in watched_training.STAGES.values())
    guide = Guide.from_pretrained("run/guide")
    assert Guide.from_pretrained("run/distilled").advise("9 locked").text == "y"
    assert (guide.advise("9 locked").text, guide.advise("9 open").text) == ("x", None)


@pytest.mark.parametrize("launcher", ["torchrun", variant("accelerate")])
def test_other_launchers(launcher):
    port = str(free_port())
    command = {
        "torchrun": ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", port, "-m", "mempi_eval"],
        "accelerate": ["launch", "--multi_gpu", "--num_processes=2", "--main_process_port", port, "-m", "mempi_eval"],
    }[launcher]
    said = finish(start(launcher, *command, "--local_rank=0", *DOORS, "split=all", "output_dir=run"))
    assert said.count("report: run/report.html") == 1 and len(read_jsonl("run/episodes.jsonl")) == 20


def test_when_a_rank_dies_the_other_exits_with_an_error():
    leader = start("mempi-train", *LONG, *TWO)
    wait_for_stage_two(leader)
    (follower,) = psutil.Process(leader.pid).children()
    sockets = [*psutil.Process(leader.pid).net_connections(), *follower.net_connections()]
    follower.kill()
    assert "rank 1 died" in finish(leader, 1)
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.variant
def test_a_stop_saves_on_all_ranks_and_a_dead_leader_is_not_waited_for():
    need_module("deepspeed")
    leader = start("mempi-train", *LONG, "distributed=zero3", "distributed.num_processes=2")
    wait_for_stage_two(leader)
    leader.send_signal(signal.SIGTERM)
    finish(leader, 130)
    last = read_jsonl("run/metrics.jsonl")[-1]["step"]
    assert max(Path("run/checkpoints").iterdir()).name == f"step-{last:06d}" and last > 0

    leader = start("mempi-train", *LONG, *TWO)  # under another strategy
    while read_jsonl("run/metrics.jsonl")[-1]["step"] <= last and leader.poll() is None:
        time.sleep(0.2)
    (follower,) = psutil.Process(leader.pid).children()
    leader.kill()
    assert f"resuming after step {last}" in finish(leader, -signal.SIGKILL)  # it ends once the follower lets go
    assert not follower.is_running() or follower.wait(5) is None


@pytest.mark.variant
def test_a_sweep_runs_through_submitit():
    need_module("submitit")
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    said = finish(start("mempi-eval", "--multirun", *launcher, *DOORS, "seed=0,1,-1"), 1)
    assert "error: seed must be" in said
    assert sorted(json.loads(path.read_text())["seed"] for path in Path("outputs").glob("*/results.json")) == [0, 1]


@pytest.mark.variant
def test_a_sweep_through_submitit_ends_in_one_table():
    need_module("submitit")
    finish(start("mempi-eval", "--multirun", "hydra/launcher=submitit_local", *DOORS, "seed=0,1"))
    (table,) = Path("outputs/sweeps").glob("seed-*/results.json")
    assert json.loads(table.read_text())["results"][0]["seeds"] == len(list(Path("outputs").glob("*-seed_?-*"))) == 2


@pytest.mark.variant
def test_a_sweep_in_one_process_under_zero():
    need_module("deepspeed")
    options = "experiment=smoke", "memories=[]", "distill.enabled=false", "algo.steps=1", "seed=0,1"
    finish(start("mempi-train", "--multirun", "distributed=zero2", "distributed.num_processes=2", *options))
    assert len(list(Path("outputs").glob("*/guide"))) == 2
