"""What the keys by which work is reused cover, and what they leave out."""

import pytest
from helpers import config

from mempi_configs.keys import world_key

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
