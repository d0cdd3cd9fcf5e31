"""Which faults are left out, and which count as their hint's failure."""

import errno
import math
import urllib.error
from collections import Counter
from contextlib import closing
from threading import Event

import httpx
import openai
import pytest
from helpers import Doors, Parrot, tiny_guide
from updates import play_groups

from mempi import MempiError, Task
from mempi.errors import NodeLostError
from mempi.llm.connection import EndpointError, PromptTooLongError
from mempi.objective.rewards import outcome_minus_length
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.rollout.faults import fault_kind_of
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.gym.remote_suite import RemoteSuite
from mempi.rollout.own_loop.command import CommandRollout
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.scheduler import Scheduler
from mempi.types import Guidance, Request

TASKS = [Task(str(number), f"task {number}") for number in range(100)]
HINTED = [Request("0", "a hint")]
POST = httpx.Request("POST", "http://endpoint.invalid")


def scheduler_of(run, **options):
    return Scheduler(FunctionRollout(run, tasks=TASKS, **{"concurrency": 0, **options}))


def raised_from(cause):
    error = RuntimeError("the agent failed")
    error.__cause__ = cause
    return error


def raising_with_a_hint(error, bare_score=1):
    def run(task, hint):
        if hint:
            raise error
        return bare_score

    return run


def test_a_fault_that_recurs_only_with_the_hint_is_its_failure():
    hints = []

    def run(task, hint):
        hints.append(hint)
        return raising_with_a_hint(RuntimeError("ran out of turns"))(task, hint)

    scheduler = scheduler_of(run, deterministic=True)
    (episode,) = scheduler.play(HINTED)
    assert (episode.outcome, episode.score, episode.hint) == ("failure", 0, "a hint")
    assert episode.blamed_on_hint and "ran out of turns" in episode.feedback
    assert scheduler.metrics["faults"] == 0
    assert episode_of(episode_record(episode)) == episode
    assert scheduler.play(HINTED) == [episode]
    assert hints == ["a hint", "a hint", None, "a hint"]


def test_a_hint_that_hangs_the_agent_or_spoils_its_score_fails():
    released = Event()

    def run(task, hint):
        if hint == "hang":
            released.wait(60)
        return math.nan if hint else 1

    with closing(scheduler_of(run, concurrency=2, timeout=0.3)) as scheduler:
        episodes = scheduler.play([Request("0", "hang"), Request("0", "spoil")])
    released.set()
    assert [(episode.outcome, episode.fault_kind) for episode in episodes] == [
        ("failure", "timeout"),
        ("failure", "bad_result"),
    ]


def test_a_crash_scores_no_better_than_the_bare_task_on_a_negative_scale():
    (episode,) = scheduler_of(raising_with_a_hint(RuntimeError(), bare_score=-200)).play(HINTED)
    assert (episode.outcome, episode.score) == ("failure", -200)


@pytest.mark.parametrize(
    "error",
    [
        openai.APITimeoutError(POST),
        openai.BadRequestError("too long", response=httpx.Response(400, request=POST), body=None),
        type("OverloadedError", (Exception,), {"__module__": "anthropic._exceptions"})(),
        httpx.ReadTimeout("slow"),
        urllib.error.URLError("no route"),
        ConnectionResetError(),
        OSError(errno.ENOSPC, "no space left"),
        EndpointError("gave up"),
        PromptTooLongError("too long"),
        NodeLostError("gone"),
        raised_from(httpx.ConnectError("refused")),
        ExceptionGroup("tools", [ValueError(), raised_from(ConnectionError())]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_outage_is_never_a_hints_failure(error):
    scheduler = scheduler_of(raising_with_a_hint(error))
    (episode,) = scheduler.play(HINTED)
    assert episode.fault and scheduler.metrics["faults"] == 1


@pytest.mark.parametrize(("bad_calls", "outcome"), [(2, "success"), (3, "success"), (4, "fault"), (99, "fault")])
def test_trouble_of_an_unknown_kind_is_not_blamed_on_the_hint_whenever_it_ends(bad_calls, outcome):
    calls = []

    def run(task, hint):
        calls.append(hint)
        if len(calls) <= bad_calls:
            raise RuntimeError("the database is down")
        return 1

    assert scheduler_of(run).play(HINTED)[0].outcome == outcome


def test_a_batch_of_harmful_hints_does_not_stop_the_run_and_shares_its_bare_episodes():
    calls = Counter()

    def run(task, hint):
        calls[hint] += 1
        return raising_with_a_hint(RuntimeError())(task, hint)

    episodes = scheduler_of(run).play([Request(task.id, "harmful") for task in TASKS] * 2)
    assert all(episode.blamed_on_hint for episode in episodes)
    assert calls == {"harmful": 600, None: 100}


def test_an_agent_that_can_take_no_hint_stops_the_run():
    scheduler = scheduler_of(raising_with_a_hint(TypeError("a bug")))
    with pytest.raises(MempiError, match=r"none of 64 different hints.*a bug"):
        scheduler.play([Request(task.id, f"hint {task.id}") for task in TASKS])


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("openai.RateLimitError: Error code: 429", "fault"),
        ("Error: connect ECONNREFUSED" + "\n    at a frame" * 10, "fault"),
        ("RuntimeError: ran out of turns", "failure"),
    ],
)
def test_a_commands_outage_is_told_from_its_standard_error(error, outcome):
    script = """grep -q '"hint": null' && echo 1 || { echo "$0" >&2; exit 1; }"""
    with closing(Scheduler(CommandRollout(["sh", "-c", script, error], tasks=TASKS))) as scheduler:
        assert scheduler.play(HINTED)[0].outcome == outcome


def test_the_words_of_an_error_do_not_decide_its_kind():
    assert fault_kind_of(ValueError("BrokenTaskError: NodeLostError: ConnectionError: ")) == "crash"


class Touchy(Parrot):
    def act(self, turns):
        return [RuntimeError("confused") if turn.hint else "wait" for turn in turns]


def test_a_memory_that_takes_part_in_an_episode_is_checked_against_one_without_it():
    scheduler = gym_scheduler(Doors(), Touchy(), ask_every=1)
    starts = scheduler.contexts(["0 locked"])
    (episode,) = scheduler.play_advised(starts, lambda contexts: [Guidance("x") for _ in contexts])
    assert episode.blamed_on_hint


def test_a_hint_is_not_blamed_for_another_that_crashes_the_agents_whole_batch():
    class Brittle(Parrot):
        def act(self, turns):
            if any(turn.hint == "harmful" for turn in turns):
                raise RuntimeError("confused")
            return super().act(turns)

    requests = [Request("0 locked", "harmful"), Request("0 locked", "x"), Request("1 locked", "x")]
    episodes = gym_scheduler(Doors(), Brittle()).play(requests)
    assert [episode.outcome for episode in episodes] == ["failure", "success", "success"]


def test_training_rewards_a_harmful_hint_as_a_failure():
    guide = tiny_guide()
    scheduler = scheduler_of(raising_with_a_hint(RuntimeError("ran out of turns")))
    contexts = scheduler.contexts(["0"])
    (group,) = play_groups(guide, scheduler, contexts, lambda _: [False, True], outcome_minus_length, 1.0, 0)
    silent, hinted = group.branches
    assert silent.reward == 1 and hinted.reward <= 0


UNSTEADY = """
from mempi.errors import BrokenTaskError

class Unsteady:
    name = "unsteady"
    deterministic = False

    def make_env(self):
        return self

    def reset(self, *, seed, options):
        errors = {"broken": BrokenTaskError("it has no files"), "offline": ConnectionError(), "buggy": KeyError()}
        raise errors[options["task_id"]]
"""


def test_the_kind_of_fault_comes_back_from_a_worker(tmp_path, monkeypatch):
    (tmp_path / "unsteady.py").write_text(UNSTEADY)
    monkeypatch.syspath_prepend(tmp_path)
    suite = RemoteSuite({"_target_": "unsteady.Unsteady"}, workers=1)
    with closing(suite), closing(gym_scheduler(suite, Parrot(), retries=0)) as scheduler:
        episodes = scheduler.play([Request("broken"), Request("offline"), Request("buggy")])
    assert [episode.fault_kind for episode in episodes] == ["broken_task", "outage", "crash"]
    assert episodes[0].feedback == "it has no files"
