"""When the dispatcher starts a retry or a probe, and what it does at the spending cap."""

import time
from contextlib import closing, contextmanager
from threading import Barrier, Event

import pytest
from helpers import Doors, Parrot

from mempi import BaseAgent, MempiError, RolloutResult
from mempi.errors import SpendingCapError
from mempi.rollout.base import Rollout
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.in_background import BackgroundRollout
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.scheduler import Scheduler
from mempi.types import Episode, Request, Task
from mempi.utils.journal import REPLAYS
from mempi.utils.spending import SpendingMeter

PATIENCE = 10
TASKS = [Task(name, f"task {name}") for name in ("slow", "flaky", "other")]


@contextmanager
def function_scheduler(run, retries=2, in_background=False, **options):
    rollout = FunctionRollout(run, tasks=TASKS, **options)
    scheduler = Scheduler(BackgroundRollout(rollout) if in_background else rollout, retries=retries)
    with closing(rollout), closing(scheduler):
        yield scheduler


@pytest.mark.parametrize("in_background", [False, True])
def test_retries_and_a_probe_are_played_while_another_episode_is_under_way(in_background):
    hints = []
    last_retry_began = Event()

    def run(task, hint):
        if task.id == "slow":
            return last_retry_began.wait(PATIENCE)
        hints.append(hint)
        if len(hints) == 4:
            last_retry_began.set()
        return 1 / (hint is None)

    with function_scheduler(run, in_background=in_background) as scheduler:
        slow, harmed = scheduler.play([Request("slow"), Request("flaky", "harmful")])
    assert slow.success and harmed.blamed_on_hint
    assert hints == ["harmful", "harmful", None, "harmful"]


def test_a_gymnasium_retry_is_played_while_another_reply_is_outstanding():
    flaky_turns = []
    retry_began = Event()

    class Agent(BaseAgent):
        def act_alone(self, turn):
            if turn.task.id == "0 locked":
                return "x" if retry_began.wait(PATIENCE) else "too late"
            flaky_turns.append(turn)
            if len(flaky_turns) == 1:
                raise ConnectionError("gone")
            retry_began.set()
            return "x"

    with closing(gym_scheduler(Doors(), Agent())) as scheduler:
        episodes = scheduler.play([Request("0 locked"), Request("1 locked")])
    assert [episode.outcome for episode in episodes] == ["success", "success"]


def test_a_retry_comes_after_the_first_tries_so_that_a_short_outage_can_pass():
    calls = []

    def run(task, hint):
        calls.append(task.id)
        return 1 / (len(calls) > 1)

    with function_scheduler(run, concurrency=0) as scheduler:
        scheduler.play([Request("flaky"), Request("other"), Request("slow")])
    assert calls == ["flaky", "other", "slow", "flaky"]


def test_a_probe_from_before_a_fault_is_no_evidence_against_its_hint():
    database_is_down = Event()
    early_tries = []

    def run(task, hint):
        if hint == "harmful":
            early_tries.append(hint)
            if len(early_tries) == 2:  # its probe has played by now
                database_is_down.set()
            raise RuntimeError("confused")
        if hint == "sound":
            database_is_down.wait(PATIENCE)
        return 1 / (not database_is_down.is_set())

    with function_scheduler(run, retries=1) as scheduler:
        harmful, sound = scheduler.play([Request("flaky", "harmful"), Request("flaky", "sound")])
    assert harmful.blamed_on_hint and sound.fault


def test_only_first_tries_may_get_kept_replies_even_where_an_agent_takes_batches():
    turns_asked = []

    class Agent(Parrot):
        def act(self, turns):
            is_first_call = not turns_asked
            turns_asked.extend((turn.task.id, REPLAYS.get()) for turn in turns)
            return [ConnectionError("gone"), "x"] if is_first_call else ["x"] * len(turns)

    with closing(gym_scheduler(Doors(), Agent(), batch_size=2)) as scheduler:
        scheduler.play([Request(f"{number} locked") for number in range(3)])
    assert turns_asked == [("0 locked", True), ("1 locked", True), ("2 locked", True), ("0 locked", False)]


@pytest.mark.parametrize("in_background", [False, True])
def test_at_the_cap_the_episodes_under_way_are_finished_and_recorded(in_background):
    together = Barrier(2, timeout=PATIENCE)
    meter = SpendingMeter(max_tokens=1)

    def run(task, hint):
        together.wait()
        while task.id == "slow" and not meter.spent["requests"]:
            time.sleep(0.001)
        return RolloutResult(1, tokens=5)

    with function_scheduler(run, in_background=in_background, concurrency=2, meter=meter) as scheduler:
        with pytest.raises(SpendingCapError):
            scheduler.play([Request(task.id) for task in TASKS])
        assert sorted(row.task_id for row in scheduler.table.episode_rows()) == ["flaky", "slow"]
        assert scheduler.ledger.budget.charged == 2


def test_an_async_turn_that_blocks_the_event_loop_is_timed_out():
    released = Event()

    class Blocking(BaseAgent):
        async def act_alone(self, turn):
            released.wait(PATIENCE)
            return "x"

    with closing(gym_scheduler(Doors(), Blocking(), retries=0, timeout=0.3)) as scheduler:
        (episode,) = scheduler.play([Request("0 locked")])
    released.set()
    assert episode.fault_kind == "timeout" and "rollout.timeout" in episode.feedback


@pytest.mark.parametrize("places", [[0], [0, 0], [0, 2]])
def test_a_rollout_that_does_not_answer_each_request_once_is_named(places):
    class Careless(Rollout):
        suite = Doors()

        def play(self, requests):
            for place in places:
                yield place, Episode(Task("0 open", ""), "", (), "success")

    with pytest.raises(MempiError, match=r"Careless\.play must yield one result for each place"):
        Scheduler(Careless()).play([Request("0 open"), Request("1 open")])
