from collections import Counter

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.text.errands import Errands

worlds = st.builds(Errands, st.integers(0, 99), st.integers(4, 12), st.integers(2, 8), st.integers(2, 4))


def test_gymnasium_accepts_it():
    check_env(gymnasium.make("mempi/Errands-v0", size=6).unwrapped)


@pytest.mark.parametrize(("split", "count"), [("train", 180), ("validation", 60), ("test", 160)])
def test_the_default_splits_hold_the_mix(split, count):
    suite = Errands()
    kinds = Counter(map(suite.kind, suite.task_ids(split)))
    assert kinds == {"experience": count * 3 // 5, "explained": count // 5, "misleading": count // 5}


@given(worlds)
def test_the_reference_solves_everything_and_idling_nothing(suite):
    requests = [Request(task_id) for task_id in suite.task_ids("test")]
    assert all(
        e.success and e.score == pytest.approx(1) for e in gym_scheduler(suite, ReferenceAgent(suite)).play(requests)
    )
    assert {episode.outcome for episode in gym_scheduler(suite, IdleAgent()).play(requests)} == {"failure"}


@given(worlds)
def test_test_tasks_are_new_pairs_of_known_things(suite):
    def pairs(split):
        return {(e.legs[0].target, e.legs[-1].target) for e in map(suite.errands.get, suite.task_ids(split))}

    assert not pairs("test") & (pairs("train") | pairs("validation"))
    assert set().union(*pairs("test")) == set().union(*pairs("train"))


@given(worlds)
def test_places_are_fixed_unless_the_task_says_otherwise(suite):
    usual = {}
    for errand in sorted(suite.errands.values(), key=lambda errand: errand.kind == "misleading"):
        for leg in errand.legs:
            assert (f"in the {leg.place}." in errand.goal) == (errand.kind != "experience")
            if errand.kind == "misleading":
                assert usual.get(leg.target) != leg.place
            else:
                assert usual.setdefault(leg.target, leg.place) == leg.place


def test_the_seed_makes_the_world():
    assert Errands(seed=1).errands == Errands(seed=1).errands != Errands(seed=2).errands


def test_a_wrong_place_ends_the_errand_and_reveals_nothing():
    suite = Errands()
    task_id = next(each for each in suite.task_ids("train") if suite.kind(each) == "experience")
    env, right = suite.make_env(), suite.solution(task_id)[0]
    seen, info = env.reset(options={"task_id": task_id})
    after, *outcome = env.step(next(action for action in seen["actions"] if action != right))
    assert info == {"task_id": task_id, "family": "text"}
    assert outcome == [0, True, False, {"success": False, "error": False, "looks_solved": False}]
    assert right.split()[-1] not in seen["goal"] + seen["text"] + after["text"]
