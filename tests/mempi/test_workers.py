import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from processes import daemons, wait_for
from unruly import Unruly

from mempi import MempiError
from mempi.agents.checks import IdleAgent
from mempi.rollout.gym import remote_suite
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.gym.remote_suite import RemoteSuite
from mempi.types import Request

SPEC = {"_target_": "unruly.Unruly"}


def play(tasks, workers=2, timeout=60, retries=0, agent=None):
    with (
        closing(RemoteSuite(SPEC, workers, timeout=timeout)) as suite,
        closing(gym_scheduler(suite, agent or IdleAgent(), retries=retries)) as scheduler,
    ):
        return scheduler.play(list(map(Request, tasks)))


def test_workers_are_reused_and_the_agent_gets_batches():
    class Counting(IdleAgent):
        sizes = ()

        def act(self, turns):
            self.sizes += (len(turns),)
            return super().act(turns)

    agent = Counting()
    episodes = play(["fine"] * 40, agent=agent)
    assert all(episode.success for episode in episodes)
    assert len({episode.observation for episode in episodes} - {str(os.getpid())}) == 2 == max(agent.sizes)


def test_a_worker_is_replaced_in_time(monkeypatch):
    monkeypatch.setattr(remote_suite, "EPISODES_PER_WORKER", 2)
    assert len({episode.observation for episode in play(["fine"] * 5, workers=1)}) == 3


@pytest.mark.parametrize(
    ("task", "cause"), [("dies", "died"), ("hangs", "no answer in 3 s"), ("raises", "OSError: gone")]
)
def test_a_broken_worker_is_a_fault_and_leaves_nothing_behind(task, cause):
    broken, fine = play([task, "fine"], workers=1, timeout=3)
    assert (broken.outcome, fine.outcome) == ("fault", "success")
    assert cause in broken.feedback
    assert list(Path().glob("daemon-*")) and not daemons()


def test_a_fault_is_played_again_in_a_new_worker():
    assert play(["dies once"], retries=1)[0].success


def test_a_refusal_in_a_worker_stops_the_run():
    with pytest.raises(MempiError, match="there is no task 'other'"):
        play(["hangs", "other"])
    assert not daemons()


def test_an_interpreter_that_cannot_run_the_worker_is_named():
    Path("python").write_text("#!/bin/sh\necho 'No module named gymnasium' >&2")
    Path("python").chmod(0o755)
    with pytest.raises(MempiError, match="No module named gymnasium"):
        RemoteSuite(SPEC, 1, python="./python")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_stopped_run(stop, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules[Unruly.__module__].__file__).parent))
    options = ["env=custom", "env._target_=unruly.Unruly", "agent=idle", "env.workers=1"]
    program = "import signal; signal.signal(2, signal.default_int_handler); from mempi_eval.cli import main; main()"
    run = subprocess.Popen([sys.executable, "-c", program, *options], stderr=subprocess.PIPE, text=True)
    wait_for(daemons)
    children = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(stop)
    assert "Traceback" not in run.communicate(timeout=60)[1]
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert run.returncode and len(children) >= 3
