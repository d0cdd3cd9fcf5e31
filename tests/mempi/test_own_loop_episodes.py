"""What one episode of an agent with its own loop is given, and what is made of its result."""

import time
from collections import defaultdict, namedtuple
from contextlib import closing
from dataclasses import dataclass
from threading import Event, Lock
from types import SimpleNamespace

import numpy as np
import pandas
import pydantic
import pytest
from pydantic_ai import Agent

from mempi import MempiError, RolloutResult, Task
from mempi.rollout.own_loop.data_copy import copy_plain_data
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.ray.calls import RayCalls
from mempi.rollout.scheduler import Scheduler
from mempi.types import Request


def play(run, count=1, data=None, **options):
    with closing(FunctionRollout(run, tasks=[Task("t", "a goal", data=data)], **options)) as rollout:
        return Scheduler(rollout, retries=0).play([Request("t")] * count)


def test_an_episode_does_not_see_what_another_did_to_the_data():
    client = Lock()
    data = {"order": {"refunds": []}, "client": client}

    def run(task, hint):
        assert task.data["client"] is client
        task.data["order"]["refunds"].append(5)
        return len(task.data["order"]["refunds"]) > 1

    assert [episode.outcome for episode in play(run, 3, data)] == ["failure"] * 3
    assert data["order"] == {"refunds": []}


@dataclass(frozen=True, slots=True)
class Cart:
    items: list
    client: object = None


class Order(pydantic.BaseModel):
    items: list


@pytest.mark.parametrize(
    ("data", "part_of"),
    [
        (([0],), lambda data: data[0]),
        (namedtuple("Pair", "items")([0]), lambda data: data.items),
        (defaultdict(list, items=[0]), lambda data: data["items"]),
        (Cart([0], Lock()), lambda data: data.items),
        (Order(items=[0]), lambda data: data.items),
        (SimpleNamespace(items=[0]), lambda data: data.items),
        ([np.zeros(1)], lambda data: data[0]),
        (pandas.Series([0]), lambda data: data),
    ],
)
def test_each_form_of_plain_data_is_copied(data, part_of):
    duplicate = copy_plain_data(data)
    part_of(duplicate)[0] = 1
    assert type(duplicate) is type(data)
    assert (part_of(data)[0], part_of(duplicate)[0]) == (0, 1)


def test_a_copy_keeps_objects_and_its_own_shape():
    agent = Agent()  # a library's dataclass
    data = {"cart": Cart([], agent), "kind": Cart}
    data |= {"itself": data, "same cart": data["cart"]}
    duplicate = copy_plain_data(data)
    assert duplicate["cart"].client is agent and duplicate["kind"] is Cart
    assert duplicate["itself"] is duplicate and duplicate["same cart"] is duplicate["cart"]


@pytest.mark.parametrize("score", [10**400, 10**5000, 1e308, -1e308], ids=["long", "longer", "high", "low"])
def test_a_score_that_cannot_be_averaged_is_a_fault(score):
    (episode,) = play(lambda task, hint: RolloutResult(score, success=True))
    assert (episode.outcome, episode.fault_kind, episode.score) == ("fault", "bad_result", 0)


def test_messages_over_the_limit_are_a_fault():
    messages = [{"role": "assistant", "content": "x" * 18_000_000}]
    (episode,) = play(lambda task, hint: RolloutResult(1, messages=messages))
    assert episode.fault and "at most 16 MiB" in episode.feedback


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"success": np.array([True, False])}, "success must be true or false"),
        ({"looks_solved": np.array([])}, "looks_solved must be true or false"),
        ({"tokens": 10**400}, "tokens must be one number"),
    ],
)
def test_a_field_of_the_wrong_form_is_named(fields, message):
    with pytest.raises(MempiError, match=message):
        play(lambda task, hint: RolloutResult(1, **fields))


def test_waiting_for_the_event_loop_does_not_count_towards_the_time_out():
    async def run(task, hint):
        time.sleep(0.1)
        return True

    assert all(episode.success for episode in play(run, 20, timeout=1))


def test_an_episode_that_blocks_the_event_loop_for_good_is_the_only_one_to_time_out():
    released = Event()

    async def run(task, hint):
        return released.wait(60)

    try:
        episodes = play(run, 2, timeout=0.3)
    finally:
        released.set()
    assert [episode.fault_kind for episode in episodes] == ["timeout", "outage"]


def test_waiting_for_a_worker_on_ray_does_not_count_towards_the_time_out(monkeypatch):
    class SlowToStart:
        """Stands in for a worker whose node has yet to join."""

        def __init__(self, cluster):
            self.call = lambda *_: time.sleep(1)
            self.wait_for_a_node = self.stop = lambda: None
            self.call_once = lambda *_: {"returned": b"I1\n."}  # the number 1, pickled

    monkeypatch.setattr(f"{RayCalls.__module__}.RayWorker", SlowToStart)
    (episode,) = play(lambda task, hint: 1, cluster=object(), timeout=0.5)
    assert episode.success
