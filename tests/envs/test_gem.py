"""GEM's own games through `env=gym`, in the interpreter that `make gem` sets up."""

from contextlib import closing
from pathlib import Path

import pytest
from conftest import need
from helpers import read_jsonl

from mempi import MempiError
from mempi.rollout.gym.remote_suite import RemoteSuite
from mempi_envs.external import GymSuite
from mempi_train import train

PYTHON = Path(__file__).parents[2] / ".venv-gem" / "bin" / "python"


@pytest.fixture
def python():
    need(PYTHON.exists(), "the interpreter that `make gem` sets up")
    return str(PYTHON)


def suite_of(game, python):
    return closing(RemoteSuite({"_target_": "mempi_envs.external.GymSuite", "id": f"gem:{game}"}, 1, python))


class Counter:
    """Guesses 1, then 2, and so on."""

    deterministic = True

    def act(self, turns):
        return [f"\\boxed{{{len(turn.history) + 1}}}" for turn in turns]


def test_a_smoke_guide_is_trained_and_a_near_miss_is_no_win(python):
    options = ["env=gym", "env.id=gem:game:GuessTheNumber-v0-easy", f"env.python={python}", "env.workers=1"]
    options += [
        "+env.options={max_number:4,max_turns:2}",
        "max_tasks.train=6",
        "distill.epochs=1",
        "algo.steps=1",
        "memories=[mempi]",
    ]
    trained = train(agent=Counter(), output_dir="run", overrides=["experiment=smoke", "collect.tries=1", *options])
    trained.require_complete()
    episodes = read_jsonl("run/trajectories.jsonl")
    assert {each["outcome"] for each in episodes} == {"success", "failure"}
    for each in episodes:
        assert each["score"] > 0 and (each["outcome"] == "success") == (each["score"] == 1)
        assert each["task"]["goal"].startswith("You are playing Guess The Number.")
    assert trained.results["mempi"]["tasks"] == 4


@pytest.mark.variant
def test_the_board_is_shown_and_a_seed_is_a_task(python):
    with suite_of("game:Sudoku-v0-easy", python) as suite, closing(suite.make_env()) as env:
        first, other, again = (env.reset(options={"task_id": seed})[0]["text"] for seed in "010")
        assert first == again != other and "C1 C2" in first
        assert "current board" in env.step("\\boxed{1 1 1}")[0]["text"]
    with pytest.raises(MempiError, match="the nearest are gem:game:Sudoku-v0-easy"):
        suite_of("game:Sudoku-easy", python)


def test_without_its_interpreter_the_error_says_how_to_get_one():
    with pytest.raises(MempiError, match="make gem"):
        GymSuite("gem:game:Sudoku-v0-easy")
