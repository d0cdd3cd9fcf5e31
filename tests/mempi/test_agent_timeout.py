"""`rollout.timeout`: a user's agent that hangs costs its episodes, and not the run."""

import os
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from endpoints import refused
from helpers import DOORS, Doors, Parrot, evaluated

from mempi import MempiError
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request

LIMIT = 0.3
TASKS = [f"{number} open" for number in range(6)]


class Hanging(Parrot):
    def __init__(self, hang, on=TASKS):
        super().__init__()
        self.hang, self.on = hang, on

    def act(self, turns):
        if any(turn.task.id in self.on for turn in turns):
            self.hang()
        return super().act(turns)


def play(agent, tasks=TASKS[:1], timeout=LIMIT, retries=0):
    with closing(gym_scheduler(Doors(), agent, timeout=timeout, retries=retries)) as scheduler:
        return scheduler.play(list(map(Request, tasks)))


def sleeps():
    time.sleep(600)


def spins():
    while True:
        pass


def reads_a_silent_socket_and_retries():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        while True:
            with suppress(Exception):
                ours.recv(1)


def waits_for_a_pool():
    released = threading.Event()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(released.wait).result()
    finally:
        released.set()


@pytest.mark.parametrize("hang", [sleeps, spins, reads_a_silent_socket_and_retries, waits_for_a_pool])
def test_a_hang_is_a_fault_that_says_where(hang):
    handler = signal.getsignal(signal.SIGVTALRM)
    (episode,) = play(Hanging(hang))
    assert episode.fault and "no answer in 0.3 s (rollout.timeout)" in episode.feedback
    assert "test_agent_timeout.py, line" in episode.feedback
    assert signal.getsignal(signal.SIGVTALRM) == handler


def test_only_the_task_that_hangs_is_lost():
    episodes = play(Hanging(sleeps, on=TASKS[:1]), TASKS, retries=1)
    assert [episode.outcome for episode in episodes] == ["fault"] + ["success"] * 5


def test_an_agent_that_never_answers_stops_the_run():
    with pytest.raises(MempiError, match=r"Hanging.act ran out of time 5 times in a row.*raise rollout.timeout"):
        play(Hanging(sleeps), TASKS, timeout=0.05, retries=2)


def test_a_hang_at_the_end_of_an_episode_stops_the_run():
    agent = Parrot()
    agent.end_episode = lambda *_: sleeps()
    with pytest.raises(MempiError, match=r"Parrot.end_episode: no answer"):
        play(agent)


def test_an_agent_keeps_its_thread_and_its_own_alarm():
    with closing(sqlite3.connect(":memory:")) as notes:
        seen = []
        agent = Hanging(lambda: seen.extend([*notes.execute("select 7").fetchone(), signal.alarm(0)]))
        assert play(agent, timeout=60)[0].success and seen == [7, 0]


def test_ctrl_c_reaches_a_hung_agent():
    with pytest.raises(KeyboardInterrupt):
        play(Hanging(lambda: (os.kill(os.getpid(), signal.SIGINT), sleeps())), timeout=60)
    assert "mempi-agent-timeout" not in [thread.name for thread in threading.enumerate()]


def test_a_run_on_another_thread_still_plays():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(play, Parrot()).result()[0].success


def test_the_option_reaches_the_loop_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr("helpers.Parrot", lambda: Hanging(sleeps, on=["9 locked"]))
    (row,) = evaluated(*DOORS, f"rollout.timeout={LIMIT}", "rollout.retries=1", "memories=[none]")["results"]
    assert (row["success"], row["faults"]) == (1, 1)


def test_a_built_in_agent_may_wait_out_a_rate_limit(endpoint):
    endpoint.script = [refused(429, "slow down", Retry_After="0.3")]
    options = [*DOORS[:3], *endpoint.options, "rollout.timeout=0.01", "rollout.retries=0", "memories=[none]"]
    assert evaluated(*options)["results"][0]["faults"] == 0
