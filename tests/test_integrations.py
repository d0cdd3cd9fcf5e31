"""Whole runs with parts from outside: a user's classes, a mix of suites, a real server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import config, evaluated, read_jsonl

from mempi_train.launching import run_training

BIN, EXAMPLES = Path(sys.executable).parent, Path(__file__).parents[1] / "examples"


def test_the_examples_plug_in_from_another_folder():
    for example in EXAMPLES.glob("*.py"):
        assert len(example.read_text().splitlines()) < 40
        shutil.copy(example, ".")
    options = [
        "env=gym",
        "env.id=my_env:Vending",
        "env.workers=1",
        "agent=custom",
        "agent._target_=my_agent.WordMatcher",
    ]
    options += ["max_tasks={train:12,test:8}", "memory.retrieval.k=1", "output_dir=run"]
    subprocess.run([BIN / "mempi-train", "experiment=smoke", *options], check=True)
    success = {row["memory"]: row["success"] for row in json.loads(Path("run/results.json").read_text())["results"]}
    assert success["retrieval"] > success["none"]


@pytest.mark.usefixtures("sandbox", "browser")
def test_every_stage_runs_on_a_mix_of_the_three_families():
    mix = [
        "+env@mix.shell=terminal",
        "mix.shell.workers=1",
        "+env@mix.web=miniwob",
        "mix.web.workers=1",
        "mix.web.weight=2",
    ]
    small = [
        "mix.web.tasks=[click-test]",
        "max_tasks={train:2,validation:1,test:1}",
        "algo.tasks_per_step=6",
        "algo.steps=1",
    ]
    mix += ["collect.source=null", "env.collect_source=reference", "mix.shell.collect_source=reference"]
    run_training(
        config("experiment=smoke", *mix, *small, "algo.group_size=2", "memories=[none,mempi]", "output_dir=run")
    )
    parts = {"errands", "shell", "web"}
    assert {entry["task_id"].split(":")[0] for entry in read_jsonl("run/bank.jsonl")} == parts
    assert set(json.loads(Path("run/results.json").read_text())["results"][1]["by_kind"]) == parts
    assert {row["task"]["family"] for row in read_jsonl("run/episodes.jsonl")} == {"text", "terminal", "web"}


@pytest.mark.usefixtures("sandbox", "browser")
@pytest.mark.variant
def test_a_real_server_plays_all_three_families(real_server):
    url, model = real_server
    agent = ["agent=openai", f"agent.model={model}", f"agent.base_url={url}", "agent.max_tokens=16"]
    mix = ["+env@mix.shell=terminal", "+env@mix.web=miniwob", "max_tasks.test=1", "rollout.max_steps=2"]
    (row,) = evaluated(*agent, *mix, "agent.concurrency=1")["results"]
    steps = [step for episode in read_jsonl("out/episodes.jsonl") for step in episode["steps"]]
    assert (row["tasks"], row["faults"], row["usage"]["requests"]) == (3, 0, len(steps))
    assert row["usage"]["output_tokens"] > len(steps) and any(step["action"] for step in steps)
