"""Episodes on a real Ray cluster. One head node serves the file, and this process stays connected to it."""

import secrets
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
from conftest import need_module
from endpoints import said
from processes import daemons, wait_for

from mempi import MempiError, Request, Rollout, RolloutResult, Task
from mempi.agents.checks import IdleAgent
from mempi.errors import SpendingCapError
from mempi.rollout import retrying
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.own_loop.command import CommandRollout
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.ray.connection import connected
from mempi.rollout.ray.local_node import local_node
from mempi.rollout.ray.suite import RaySuite
from mempi.rollout.scheduler import Scheduler
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.rollouts import open_scheduler
from mempi_configs.compose import load_config
from mempi_configs.keys import identity
from mempi_configs.schema import RolloutConfig

JOIN = [sys.executable, str(Path(__file__).parents[2] / "eval/benchmarks/ray_nodes.py")]
UNRULY = {"_target_": "unruly.Unruly"}
RAY = "rollout.executor=ray"
MINE = """
import asyncio, os, pathlib, subprocess, time

async def run(task, hint, seed):
    await asyncio.sleep(0)
    if task.goal == "raises":
        raise KeyError("order")
    if task.goal == "hangs":
        pathlib.Path(f"daemon-{subprocess.Popen(['sleep', '600'], start_new_session=True).pid}").touch()
        time.sleep(600)
    return {"score": 1, "answer": os.getpid()}
"""


@pytest.fixture(scope="module")
def head():
    """The head node's address and supervisor."""
    need_module("ray")
    before = set(psutil.Process().children())
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would write one to the home folder
        with local_node() as address, connected(address):
            assert signal.getsignal(signal.SIGTERM) is handler
            (supervisor,) = set(psutil.Process().children()) - before
            yield address, supervisor
            family = supervisor.children(recursive=True)
    assert not any(each.is_running() for each in family)


@pytest.fixture(scope="module")
def cluster(head):
    with closing(Cluster()) as shared:
        yield shared


def config(*overrides):
    return load_config("eval", overrides)


def is_under(node, pid):
    return node in psutil.Process(int(pid)).parents()


def tasks(*goals):
    return [Task(goal, goal) for goal in goals]


def play(rollout, *task_ids):
    return Scheduler(rollout, retries=0).play(list(map(Request, task_ids)))


def test_a_function_in_the_working_folder(head, cluster, monkeypatch):
    Path("mine_on_ray.py").write_text(MINE)
    monkeypatch.syspath_prepend(Path.cwd())
    goals = tasks("fine", "raises", "hangs")
    with closing(FunctionRollout("mine_on_ray:run", cluster, tasks=goals, concurrency=1)) as rollout:
        first, raised, again = play(rollout, "fine", "raises", "fine")
        assert first.success and first.answer == again.answer and is_under(head[1], first.answer)
        assert psutil.Process(int(first.answer)).nice() == psutil.Process().nice()
        assert raised.fault and raised.feedback == f"env.run: KeyError: 'order' ({Path.cwd()}/mine_on_ray.py, line 7)"
        abandoned = rollout.call(goals[2], None, 0, 0)
        wait_for(daemons)
        assert abandoned.cancel()
        wait_for(lambda: not daemons() and not psutil.pid_exists(int(first.answer)))


def test_a_closure_shows_its_line_and_stops_at_the_spending_cap(cluster):
    tokens = 60
    meter = SpendingMeter(max_tokens=100)

    def run(task, hint):
        return RolloutResult(float(task.goal), tokens=tokens)

    with closing(FunctionRollout(run, cluster, tasks=tasks("1", "x"), concurrency=1, meter=meter)) as rollout:
        assert play(rollout, "x")[0].feedback.endswith(f"({__file__}, line {run.__code__.co_firstlineno + 1})")
        with pytest.raises(SpendingCapError):
            play(rollout, *"1111")
    assert meter.spent["input_tokens"] == 120


def test_a_command(cluster):
    script = "if grep -q fails; then echo broken >&2; exit 3; fi; echo 1"
    with closing(CommandRollout(["sh", "-c", script], cluster, tasks=tasks("fine", "fails"), concurrency=1)) as rollout:
        fine, failed = play(rollout, "fine", "fails")
    assert fine.success and failed.feedback == "env.command: CommandError: exit status 3; it last said: broken"


def test_what_cannot_reach_a_node_is_named(cluster):
    lock = threading.Lock()
    with pytest.raises(MempiError, match=r"env\.run cannot be sent between Ray's nodes.*inside your function"):
        FunctionRollout(lambda task, hint: lock.locked(), cluster, tasks=tasks("a"))
    absent = CommandRollout("no-such-program", cluster, tasks=tasks("a"))
    with closing(absent), pytest.raises(MempiError, match="no-such-program is not a program"):
        play(absent, "a")


def test_a_hung_environment_times_out_under_another_interpreter(cluster):
    Path("python").write_text(
        f'#!/bin/sh\ntouch used; PYTHONPATH={Path(__file__).parents[1]} exec {sys.executable} "$@"'
    )
    Path("python").chmod(0o755)
    suite = RaySuite(cluster, UNRULY, 1, "./python", 1)
    with closing(suite), closing(gym_scheduler(suite, IdleAgent(), retries=0)) as loop:
        (hung,) = loop.play([Request("hangs")])
    assert hung.fault and "no answer in 1 s (env.timeout)" in hung.feedback
    assert Path("used").exists() and list(Path().glob("daemon-*")) and not daemons()


def test_a_lost_node_is_retried_and_its_idle_workers_move(head, monkeypatch, caplog):
    monkeypatch.setattr(retrying, "MAX_FAULTS_IN_A_ROW", 1)

    class Saboteur(IdleAgent):
        def act(self, turns):
            if not all(is_under(head[1], turn.start) for turn in turns):
                second.close()
            return super().act(turns)

    with ExitStack() as stack, ExitStack() as second:
        second.enter_context(local_node([*JOIN, head[0]]))
        suite = stack.enter_context(closing(RaySuite(stack.enter_context(closing(Cluster())), UNRULY, 2)))
        idle = [stack.enter_context(closing(suite.make_env())) for _ in range(2)]

        def on_head():
            return sorted(is_under(head[1], env.reset(options={"task_id": "fine"})[0]["text"]) for env in idle)

        assert on_head() == [False, True]
        loop = stack.enter_context(closing(gym_scheduler(suite, Saboteur(), retries=1)))
        assert all(episode.success for episode in loop.play([Request("fine")] * 4))
        assert caplog.text.count("to retry: environment: NodeLostError") == 1
        assert on_head() == [True, True]


def test_the_agent_is_asked_from_the_run_and_within_its_cap(head, endpoint):
    endpoint.answer = lambda _: said("Action: look")
    options = [RAY, f"rollout.ray_address={head[0]}", "env.workers=1", "max_tasks.test=2", "rollout.max_steps=2"]
    opened = open_scheduler(config(*options, *endpoint.options), ["test"], SpendingMeter(max_tokens=200))
    with pytest.raises(SpendingCapError), opened as loop:
        assert isinstance(loop.suite.whole, RaySuite)
        loop.play(list(map(Request, loop.suite.task_ids("test"))))
    assert len(endpoint.requests) == 2


def test_a_killed_run_leaves_nothing_on_the_node(head):
    Path("mine_on_ray.py").write_text(MINE)
    program = f"""
from mempi import Task
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.ray.cluster import Cluster
FunctionRollout("mine_on_ray:run", Cluster({head[0]!r}), tasks=["a"]).call(Task("t", "hangs"), None, 0, 0).result()
"""
    with subprocess.Popen([sys.executable, "-c", program]) as run:
        try:
            wait_for(daemons)
        finally:
            run.kill()
    wait_for(lambda: not daemons())


def test_a_local_ray_stays_on_loopback_without_a_dashboard(head):
    listening = []
    for process in head[1].children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            listening += [ip_address(each.laddr.ip) for each in process.net_connections() if each.status == "LISTEN"]
    assert listening and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in listening)


def test_another_cluster_than_the_callers_is_refused(head):
    with pytest.raises(MempiError, match="already connected to Ray"):
        Cluster("127.0.0.1:1")


def test_an_address_that_is_not_listened_on_is_named(monkeypatch):
    need_module("ray")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(MempiError, match=r"nothing answers at rollout\.ray_address"):
            Cluster(f"127.0.0.1:{unheard.getsockname()[1]}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "dask"}, "must be one of local, ray"),
        ({"ray_address": "node1:6379"}, "needs rollout.executor=ray"),
        ({"executor": "ray", "ray_address": "node1"}, "must be the head's host:port"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(MempiError, match=message):
        RolloutConfig(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([RAY, "env.workers=0", "agent=idle"], "give env.workers"),
        ([RAY, "env=custom", f"env._target_={Rollout.__module__}.Rollout"], "a Rollout of your own"),
    ],
)
def test_what_cannot_be_moved_to_ray_is_refused(options, message):
    with pytest.raises(MempiError, match=message), open_scheduler(config(*options), ["test"], SpendingMeter()):
        pass


def test_ray_changes_no_identity_and_plays_from_one_rank():
    on_ray = config(RAY, "rollout.ray_address=node1:6379")
    assert on_ray.distributed.players == 1
    assert not any("executor" in key or "ray_" in key for key in identity(asdict(on_ray)))


def test_the_default_imports_no_ray():
    program = (
        "import sys, mempi_configs.builders.rollouts, mempi.rollout.own_loop.function; print('ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
