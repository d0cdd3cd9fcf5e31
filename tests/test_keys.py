"""What the keys by which work is reused cover, and what they leave out."""

from pathlib import Path

import pytest
from helpers import config

from mempi import BaseSuite, Entry
from mempi_configs.fingerprints import sources_of
from mempi_configs.keys import bank_key, differences, guide_key, is_incidental, world_key
from mempi_configs.run_names import folder_for
from mempi_configs.sweep_jobs import SweepJob

FUNCTION = ["env=function", "env.run=mine:run", "env.tasks=tasks.jsonl"]
SOURCES = {"env.run": "code", "env.tasks": "tasks"}


@pytest.mark.parametrize(
    ("override", "is_same"),
    [
        ("env.tasks=more.jsonl", True),
        ("max_tasks.train=3", True),
        ("spending.max_cost=1", True),
        ("env.concurrency=2", True),
        ("algo.steps=3", True),
        ("seed=1", False),
        ("env.success_score=0.5", False),
    ],
)
def test_the_world_is_the_agent_the_environment_and_the_seed(override, is_same):
    assert (world_key(config(*FUNCTION, override), SOURCES) == world_key(config(*FUNCTION), SOURCES)) == is_same


def test_the_world_has_the_users_code_and_not_their_tasks():
    options = config(*FUNCTION)
    more_tasks, other_code = (world_key(options, SOURCES | {key: "changed"}) for key in ("env.tasks", "env.run"))
    assert more_tasks == world_key(options, SOURCES) != other_code


def test_the_final_agent_has_the_key_that_it_would_have_in_training():
    both = config("agent=idle", "agent@eval_agent=tiny")
    assert world_key(both, {}) == world_key(config("agent=idle"), {}, "eval_agent")
    assert world_key(both, {}) != world_key(both, {}, "eval_agent") == world_key(config("agent=tiny"), {})


class Careful:
    """An agent that says which of its options change no result."""

    incidental_options = ("log_file",)

    def __init__(self, **options):
        self.options = options


@pytest.mark.parametrize(
    ("option", "is_same"),
    [("retries", False), ("timeout", False), ("stop_token", False), ("log_file", True), ("hf_token", True)],
)
def test_a_custom_agents_options_count_unless_it_says_otherwise_or_they_are_secret(option, is_same):
    first, second = (
        world_key(config("agent=custom", f"agent._target_={__name__}.Careful", f"+agent.{option}={value}"), {})
        for value in ("one", "two")
    )
    assert (first == second) == is_same


def test_a_built_in_agent_has_the_incidental_options_of_its_endpoint():
    agent = config("agent=openai", "agent.model=m", "agent.base_url=http://localhost/v1").agent
    assert differences({"agent": agent | {"retries": 0, "cache": "x", "temperature": 1}}, {"agent": agent}) == [
        "agent.temperature"
    ]


def test_a_stored_config_has_no_users_class_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("theirs.py").write_text("open('imported', 'w')\nclass Agent: incidental_options = ('log',)")
    assert not is_incidental({"agent": {"_target_": "theirs.Agent", "log": 1}}, "agent.log", are_trusted=False)
    assert not Path("imported").exists()


def test_the_bank_follows_the_world_the_tasks_and_the_hinter_but_not_training():
    def key(*overrides, tasks=("a",), sources=SOURCES):
        return bank_key(config(*FUNCTION, *overrides), sources, tasks)

    assert key() == key("algo.steps=3", "distill.epochs=1", "env.timeout=5")
    others = [key("seed=1"), key("hinter.max_steps=1"), key("collect.tries=2"), key(tasks=("a", "b"))]
    assert len({key(), *others, key(sources=SOURCES | {"env.tasks": "reworded"})}) == 6


def test_the_guide_follows_its_lessons_and_its_training_but_not_the_world():
    def key(*overrides, hint="knock"):
        return guide_key(config(*overrides), [Entry("door", "", hint)], 2.0, 32, None)

    assert key() == key("agent=idle", "algo.steps=3", "distill.search=true")
    assert len({key(), key(hint="ring"), key("distill.learning_rate=0.1"), key("guide.lora.rank=1")}) == 4


def test_a_local_agents_weights_are_in_the_world_key_and_a_copy_has_the_same():
    def key():
        run = config("agent.model=mine")
        return world_key(run, sources_of(run, BaseSuite()))

    weights = Path("mine/model.safetensors")
    weights.parent.mkdir()
    weights.write_bytes(b"before")
    first = key()
    weights.write_bytes(b"before")
    assert key() == first
    weights.write_bytes(b"after!")
    assert key() != first


def test_a_sweep_over_caps_gives_each_job_its_folder():
    def folder(cap):
        run = config(f"spending.max_cost={cap}")
        vars(run).update(sweep_job=SweepJob("sweep", {"spending.max_cost": cap}))
        made = folder_for(run, "errands")
        made.mkdir(parents=True, exist_ok=True)
        return made

    assert folder(1) == folder(1) != folder(2)
