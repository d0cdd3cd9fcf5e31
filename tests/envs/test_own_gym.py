"""`env=gym`: what a user's own environment may return, and what mempi makes of it."""

import math
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from helpers import evaluated

from mempi import MempiError
from mempi.agents.checks import IdleAgent
from mempi.rollout.gym import env_worker
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_envs.external import GymSuite


class Plain:
    """Has no base class, no spaces, no `close` and no `options`. Its steps return what it was given."""

    def __init__(self, steps, start=("A lever.", {})):
        self.steps, self.start = steps, start

    def reset(self, seed=None):
        self.left = list(self.steps)
        return self.start

    def step(self, action):
        return self.left.pop(0)


class Proper(Plain, gymnasium.Env):
    pass


class Seedless(Plain):
    def reset(self):
        return self.start


class Listing(Plain):
    task_ids = ("a", "b")


@pytest.fixture
def play(monkeypatch):
    def play(*steps, env=Proper, episodes=1, made_with=(), **options):
        monkeypatch.setattr("helpers.Lever", env, raising=False)
        suite = GymSuite("helpers:Lever", {"steps": steps, **dict(made_with)}, **options)
        with closing(gym_scheduler(suite, IdleAgent(), retries=0)) as scheduler:
            return scheduler.play([Request(str(number)) for number in range(episodes)])[0]

    return play


def last(reward=1.0, **info):
    return "Clunk.", reward, True, False, info


def on_the_way(reward=0.0, **info):
    return "Click.", reward, False, False, info


def as_from_a_worker(value):
    return env_worker.decode(env_worker.encode(value))


@pytest.mark.parametrize("reward", [math.nan, math.inf, -math.inf, np.float32("nan"), np.array([np.inf]), "nan", None])
def test_a_reward_that_is_no_finite_number_is_a_fault(reward, play):
    for steps in ([last(reward, success=True)], [on_the_way(0.5), on_the_way(as_from_a_worker(reward)), last()]):
        episode = play(*steps)
        assert episode.fault and "the reward is" in episode.feedback and math.isfinite(episode.score)


def test_rewards_whose_sum_is_infinite_are_a_fault(play):
    episode = play(on_the_way(1e308), last(1e308))
    assert episode.fault and math.isfinite(episode.score)


def test_a_suite_of_ones_own_gets_the_same_checks():
    class Broken(TextEnv):
        def begin(self, task_id):
            return task_id, Scene("")

        def perform(self, action):
            return Scene("", reward=math.nan, won=True)

    suite = SplitSuite({"test": ["only"]})
    suite.make_env = lambda: Broken(["only"], 1)
    assert gym_scheduler(suite, IdleAgent()).play([Request("only")])[0].fault


NO = ["False", " false", "no", "0", "", None, 0, np.False_, np.array([False]), np.array([[0.0]]), torch.tensor(False)]
YES = [True, "True", "yes", "1", 1, 1.0, np.True_, np.array([True]), torch.tensor([1])]


@pytest.mark.parametrize("carried", [lambda value: value, as_from_a_worker], ids=["in place", "from a worker"])
def test_a_flag_means_what_it_says(carried, play):
    for flag, meant in [*((each, False) for each in NO), *((each, True) for each in YES)]:
        flag = carried(flag)
        episode = play(last(success=flag, looks_solved=flag))
        assert (episode.success, bool(episode.looks_solved)) == (meant, meant), flag
        understood, error = play(on_the_way(understood=flag), last(error=flag)).steps
        assert (understood.admissible, error.error) == (meant, meant), flag
        for ending in [(flag, False), (False, flag)]:
            assert len(play(("Click.", 0, *ending, {}), last()).steps) == (1 if meant else 2), flag


@pytest.mark.parametrize("flag", ["failed", 0.5, -1, math.nan, np.array([False, False]), [True, False], {"a": False}])
@pytest.mark.parametrize("name", ["success", "understood", "looks_solved"])
def test_a_flag_that_says_neither_is_refused(name, flag, play):
    with pytest.raises(MempiError, match=rf'info\["{name}"\] must be True or False'):
        play(last(**{name: flag}))


def test_an_error_may_be_a_message_and_feedback_is_text(play):
    episode = play(on_the_way(error="jammed"), on_the_way(error=[0, 0]), last(error=127, feedback=np.int64(3)))
    assert [step.error for step in episode.steps] == [True, False, True] and episode.feedback == "3"


def test_an_unstated_outcome_is_read_only_from_a_plain_reward(play):
    assert play(on_the_way(-0.1), last(1)).success
    assert not play(last(0)).success and not play(last(-1)).success
    for unclear in ([last(0.2)], [last(10)], [on_the_way(1), last(1)]):
        with pytest.raises(MempiError, match=r"may or may not be a success.*env\.success_reward"):
            play(*unclear)


@pytest.mark.parametrize(
    ("steps", "needed", "won"),
    [
        ([last(0.2)], 1, False),
        ([on_the_way(0.1)] * 9 + [last(0.1)], 1, True),
        ([on_the_way(-1), last(-1)], -2, True),
        ([on_the_way(-1), last(1)], 1, False),
        ([last(0)], 0, True),
        ([last(5, success=False)], 1, False),
    ],
)
def test_success_reward_is_the_total_that_a_success_needs(steps, needed, won, play):
    assert play(*steps, success_reward=needed).success == won


def test_an_environment_needs_no_base_class(play):
    assert play(last(success=True), env=Plain).success
    assert len(play(*[on_the_way()] * 9, env=Plain, max_steps=3).steps) == 3


def test_the_command_plays_such_an_environment_in_workers():
    Path("claw_machine.py").write_text(
        "class Claw:\n"
        "    def reset(self, seed): return 'Grab the bear.', {}\n"
        "    def step(self, action): return 'You get a sticker.', 2, True, False, {}\n"
    )
    options = ["env=gym", "env.id=claw_machine:Claw", "env.tasks=8", "env.workers=1", "env.success_reward=10"]
    (row,) = evaluated(*options, "agent=idle", "memories=[none]")["results"]
    assert (row["success"], row["score"]) == (0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": dict}, "it has no reset method"),
        ({"env": Seedless}, "must take seed, to be told the task"),
        ({"env": Listing}, "must take seed and options"),
        ({"made_with": {"start": "Hi"}}, r"reset must return \(observation, info\), not 'Hi'"),
        ({"made_with": {"start": ("Hi", None)}}, "must be a dict, not None"),
        ({}, "step must return .* not a value of type tuple and length 4"),
        ({"success_reward": math.nan}, "must be a finite number"),
    ],
)
def test_another_contract_is_refused(options, message, play):
    with pytest.raises(MempiError, match=message):
        play(("Clunk.", 1.0, True, {}), **options)


@pytest.mark.parametrize(
    ("seen", "ending"),
    [
        ({"image": np.zeros((7, 7, 3)), "mission": "Go."}, "not a dict with the keys 'image', 'mission'"),
        (np.zeros((7, 7)), "not a value of type ndarray and shape (7, 7)"),
        ({"text": np.zeros(9)}, "'text' must be a string, not a value of type ndarray and shape (9,)"),
        (dict.fromkeys(range(1000)), "10, 11, …"),
    ],
)
def test_a_refused_observation_is_outlined(seen, ending, play):
    with pytest.raises(MempiError) as refusal:
        play(made_with={"start": (seen, {})})
    assert str(refusal.value).endswith(ending)
