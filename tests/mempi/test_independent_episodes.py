"""No episode waits for another's reply."""

import asyncio
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from endpoints import said
from helpers import Doors

from mempi import BaseAgent, MempiError
from mempi.agents.react import ReactAgent
from mempi.episodes.records import TRAINING, Work
from mempi.memory.base import BaseMemory
from mempi.rollout import occupancy
from mempi.rollout.base import Rollout
from mempi.rollout.gym.loop import GymRollout, gym_scheduler
from mempi.rollout.in_background import BackgroundRollout
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Episode, Request, Task
from mempi_envs.text.errands import Errands

PATIENCE = 20
DOORS = [Request(task_id, "x") for task_id in Doors().task_ids("train")]


def test_other_episodes_end_while_one_reply_is_outstanding(endpoint):
    others_ended = threading.Event()
    under_way = []
    most = []

    def answer(body):
        under_way.append(1)
        most.append(len(under_way))
        if "slow" in body["messages"][1]["content"]:
            others_ended.wait(PATIENCE)
        under_way.pop()
        return said("Action: wait")

    endpoint.answer = answer
    suite = Errands()
    requests = [Request(task_id, None if n else "slow") for n, task_id in enumerate(suite.task_ids("train")[:9])]
    order = []
    with closing(GymRollout(suite, ReactAgent(model="m", base_url=endpoint.url, concurrency=3), batch_size=5)) as loop:
        for place, episode in loop.play(requests):
            order.append((place, len(episode.steps)))
            if len(order) == 8:
                others_ended.set()
    assert order[-1] == (0, 4) and sorted(order) == [(n, 4) for n in range(9)] and max(most) <= 3


def test_a_subclass_that_overrides_act_still_gets_batches(endpoint):
    class Mine(ReactAgent):
        def act(self, turns):
            return ["x"] * len(turns)

    with closing(gym_scheduler(Doors(), Mine(model="m", base_url=endpoint.url))) as scheduler:
        assert sum(episode.success for episode in scheduler.play(DOORS)) == 8 and not endpoint.requests


class Plain(BaseAgent):
    def act_alone(self, turn):
        time.sleep(PATIENCE * (turn.task.id == "0 open"))
        return {"1 open": None}.get(turn.task.id, turn.hint).lower()


class Async(BaseAgent):
    async def act_alone(self, turn):
        await asyncio.sleep(PATIENCE * (turn.task.id == "0 open"))
        return {"1 open": None}.get(turn.task.id, turn.hint).lower()


@pytest.mark.parametrize("agent", [Plain(), Async()])
def test_a_users_lone_turn_that_hangs_or_raises_is_one_fault(agent):
    with closing(gym_scheduler(Doors(), agent, retries=0, timeout=1)) as scheduler:
        episodes = scheduler.play(DOORS)
        in_batches = scheduler.rollout.with_memory(None, lambda actor: SimpleNamespace(act=actor.act))
        hung = scheduler.play(DOORS[1:2], rollout=in_batches)[0]
        assert "rollout.timeout" in hung.feedback and scheduler.play(DOORS[:1], rollout=in_batches)[0].success
    faults = {episode.task.id: episode.feedback for episode in episodes if episode.fault}
    assert set(faults) == {"0 open", "1 open"} and sum(episode.success for episode in episodes) == 8
    assert "rollout.timeout" in faults["0 open"] and Path(__file__).name in faults["1 open"]


def test_a_lone_turn_must_give_text():
    agent = type("Mute", (BaseAgent,), {"act_alone": lambda self, turn: None})()
    with closing(gym_scheduler(Doors(), agent)) as scheduler, pytest.raises(MempiError, match=r"Mute\.act_alone must"):
        scheduler.play(DOORS)


@pytest.mark.parametrize(("batch_size", "advice"), [(1, "rollout.batch_size"), (64, "algo.max_staleness")])
def test_a_run_says_what_keeps_the_agent_idle(batch_size, advice, monkeypatch):
    class Slow(BaseAgent):
        turns_at_once = 64

        def act_alone(self, turn):
            time.sleep(0.02)
            return ""

    monkeypatch.setattr(occupancy, "WORTH_SAYING_SECONDS", 1e-9)
    occupancy.OCCUPANCY.clear()
    with closing(gym_scheduler(Doors(), Slow(), batch_size=batch_size)) as scheduler:
        scheduler.play(DOORS)
    assert "of 64 calls" in occupancy.OCCUPANCY.summary() and advice in occupancy.OCCUPANCY.summary()


def in_background(rollout):
    return closing(Scheduler(BackgroundRollout(rollout), retries=0))


def start(scheduler, step, *hints):
    return scheduler.start_owed(Work(TRAINING, step), {hint: Request("a", hint) for hint in hints})


def test_batches_overlap():
    released = threading.Event()

    def run(task, hint):
        return float(hint != "slow" or released.wait(PATIENCE))

    with in_background(FunctionRollout(run, tasks=[Task("a", "goal")])) as scheduler:
        slow = start(scheduler, 1, "slow")
        start(scheduler, 2, "quick").result(PATIENCE)
        assert scheduler.table.episode("quick").success and not scheduler.table.has("slow")
        assert scheduler.contexts(["a"])[0].task.goal == "goal" and not slow.done()
        released.set()
        slow.result(PATIENCE)
        assert scheduler.table.episode("slow").success


def test_a_rollout_of_ones_own_plays_in_the_background_and_its_error_reaches_every_asker():
    class Mine(Rollout):
        suite = Doors()

        def open_tasks(self, task_ids):
            yield from enumerate(Context(Task(each, each), "") for each in task_ids)

        def play(self, requests):
            for place, request in enumerate(requests):
                if request.hint == "stop":
                    raise MempiError("no credit")
                yield place, Episode(Task(request.task_id, ""), "", (), "success", hint=request.hint)

    with in_background(Mine()) as scheduler:
        assert [start.task.id for start in scheduler.contexts(["a", "b"])] == ["a", "b"]
        assert [episode.hint for episode in scheduler.play([Request("a", "1"), Request("b", "2")])] == ["1", "2"]
        for hint in ("stop", "later"):
            with pytest.raises(MempiError, match="no credit"):
                scheduler.play([Request("a", hint)])


def test_a_batched_agent_that_hangs_in_the_background_is_timed_out():
    agent = type("Hung", (), {"act": lambda self, turns: time.sleep(PATIENCE)})()
    with in_background(GymRollout(Doors(), agent, timeout=0.1)) as scheduler:
        assert "rollout.timeout" in scheduler.play(DOORS[:1])[0].feedback


def test_an_episode_of_an_unfinished_batch_is_not_played_again():
    released = threading.Event()
    calls = []

    def run(task, hint):
        calls.append(hint)
        return float(hint != "slow" or released.wait(PATIENCE))

    with in_background(FunctionRollout(run, tasks=[Task("a", "goal")], deterministic=True)) as scheduler:
        first = start(scheduler, 1, "quick", "slow")
        while not scheduler.table.has("quick"):
            time.sleep(0.01)
        start(scheduler, 2, "quick").result(PATIENCE)
        released.set()
        first.result(PATIENCE)
        assert scheduler.table.has("slow") and calls.count("quick") == 1


def test_a_retry_goes_before_later_batches_and_what_nobody_waits_for_is_not_played():
    calls = []

    def run(task, hint):
        calls.append(hint)
        time.sleep(0.05)
        return 1 / (hint != "flaky" or calls.count(hint) > 1)

    rollout = BackgroundRollout(FunctionRollout(run, tasks=[Task("a", "goal")], concurrency=1))
    with closing(Scheduler(rollout)) as scheduler:
        first = start(scheduler, 1, "flaky")
        while not calls:
            time.sleep(0.001)
        with closing(rollout.play([Request("a", "later")] * 100)) as later:
            next(later)
            first.result(PATIENCE)
            assert scheduler.table.episode("flaky").success
        start(scheduler, 2, "last").result(PATIENCE)
    assert calls.count("later") < 50


def test_a_subclasses_play_is_used_in_the_background():
    class Shouting(FunctionRollout):
        def play(self, requests):
            return super().play([Request(each.task_id, each.hint.upper()) for each in requests])

    with in_background(Shouting(lambda task, hint: 1.0, tasks=[Task("a", "goal")])) as scheduler:
        assert scheduler.play([Request("a", "x")])[0].hint == "X"


def test_an_agent_with_act_may_name_a_helper_act_one():
    class Mine(BaseAgent):
        def act(self, turns):
            return list(map(self.act_one, turns))

        def act_one(self, turn):
            return "x"

    with closing(gym_scheduler(Doors(), Mine())) as scheduler:
        assert scheduler.play(DOORS[:1])[0].success


def test_a_misspelt_hook_is_named_beside_the_hook_that_its_name_begins_with():
    with pytest.raises(MempiError, match="did you mean observe_attempts"):
        type("Mine", (BaseMemory,), {"observe": None, "observe_atempts": None})
