"""Runs that the fourth release stored open, export, are compared and are trained on from.

`run-4` is finished. `run-4-killed` got a SIGKILL in a pipelined Stage 2, after step 3 and with the checkpoint of
step 2; `run-4-killed-calls.json` lists the episodes that it had paid for by then.
"""

import json
import platform
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
from helpers import config, read_jsonl

from mempi import Guide, read_episodes
from mempi_eval import evaluate
from mempi_train import train
from mempi_train.commands.export import export

STORED = Path(__file__).parent / "stored"
SMALL = ["experiment=smoke", "guide.lora.rank=1", "checkpoints.keep=1"]
FINISHED = [*SMALL, "max_tasks.test=2", "algo.save_every=1", "memories=[none,retrieval,distilled,mempi]", "seed=1"]
KILLED = [
    *SMALL,
    *("env=function", "env.run=door_agent:run", "env.tasks=door_agent:TASKS"),
    *("algo.max_staleness=1", "algo.steps=5", "algo.save_every=2", "memories=[none,distilled,mempi]"),
]
if not platform.python_version().startswith("3.11."):  # the stored fingerprint is of that version's bytecode
    KILLED.append("keep_work=true")


@pytest.fixture
def door_agent(monkeypatch):
    shutil.copy(STORED / "door_agent.py", ".")
    monkeypatch.syspath_prepend(Path.cwd())
    yield import_module("door_agent")
    del sys.modules["door_agent"]


def hints(folder):
    return [(row["memory"], row["task"]["id"], row["hint"]) for row in read_jsonl(Path(folder, "episodes.jsonl"))]


def trained_steps(folder):
    return [line["step"] for line in read_jsonl(Path(folder, "metrics.jsonl")) if line["stage"] == "reinforce"]


@pytest.mark.parametrize("name", ["run-4", "run-4-killed"])
def test_it_exports(name):
    shutil.copytree(STORED / name, "old")
    export(config("checkpoint=old", "output_dir=exported", name="export"))
    assert 0 <= Guide.from_pretrained("exported").advise("Open door 8.").speak_probability <= 1


def test_the_finished_run_is_kept_as_it_is_and_can_be_made_longer():
    shutil.copytree(STORED / "run-4", "old")
    train(output_dir="old", overrides=FINISHED)
    for name in ("results.json", "bank.jsonl", "guide/adapter_model.safetensors"):
        assert Path("old", name).read_bytes() == (STORED / "run-4" / name).read_bytes()
    train(output_dir="old", overrides=[*FINISHED, "algo.steps=3"])
    assert trained_steps("old") == [1, 2, 3]


def test_the_finished_run_is_compared_again_with_the_same_hints():
    shutil.copytree(STORED / "run-4", "old")
    evaluate(output_dir="again", overrides=["run=old", "max_tasks.test=2"])
    assert hints("again") == hints("old")
    assert evaluate(output_dir="merged", overrides=["merge=[old,again]"]).results["mempi"]["seeds"] == 1


def test_the_killed_run_is_compared_as_far_as_it_came(door_agent):
    shutil.copytree(STORED / "run-4-killed", "old")
    assert list(evaluate(output_dir="again", overrides=["run=old"]).results) == ["none", "distilled"]
    assert {goal for goal, _, _ in door_agent.CALLS} == set(door_agent.TASKS["test"])


def test_the_killed_run_goes_on_and_pays_for_no_episode_twice(door_agent):
    shutil.copytree(STORED / "run-4-killed", "old")
    trained = train(output_dir="old", overrides=KILLED)
    assert trained_steps("old") == [1, 2, 3, 4, 5] and list(trained.results) == ["none", "distilled", "mempi"]
    paid = json.loads((STORED / "run-4-killed-calls.json").read_text())
    paid_before = sum(goal in door_agent.TASKS["train"] for goal, _, _ in paid)
    paid_now = sum(goal in door_agent.TASKS["train"] for goal, _, _ in door_agent.CALLS)
    episodes = [episode for episode in read_episodes("old") if episode.split == "train"]
    # The kill came when four steps had been played, and two trained on.
    assert paid_before + paid_now == len(episodes)
    assert 0 < paid_now == sum(episode.step == 5 for episode in episodes)
