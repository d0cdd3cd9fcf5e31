"""`env=openenv`, against OpenEnv's own server on loopback."""

import random
import socket
import sys
import threading
import time
from contextlib import ExitStack, closing
from typing import Literal

import pytest
from conftest import need_module
from helpers import evaluated, read_jsonl

from mempi import MempiError
from mempi.agents.checks import IdleAgent
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.openenv_server import OpenEnvSuite
from mempi_train import train

COLOURS = ("red", "green", "blue")


@pytest.fixture
def host(monkeypatch):
    """Serves an application, and gives its address."""
    need_module("openenv")
    monkeypatch.setitem(sys.modules, "gradio", None)  # OpenEnv then leaves out its web pages, which are slow to import
    import uvicorn

    def host(app):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with ExitStack() as stack:
        yield host


@pytest.fixture
def serve(host):
    """Serves a game in which the seed chooses the wire to cut. The keywords are the fields of its action."""
    from openenv.core import Action, Environment, Observation, State, create_fastapi_app
    from pydantic import create_model

    class Seen(Observation):
        message: str
        won: bool = False
        wires: list[str] = list(COLOURS)  # noqa: RUF012

    class Wires(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, unseeded=False):
            self.live = COLOURS[seed % 3]
            return Seen(message=f"Cut a wire of box {random.random() if unseeded else seed}.")

        def step(self, action):
            if action.wire == "crash":
                raise OSError("the box is gone")
            won = action.wire == self.live
            return Seen(message=f"You cut {action.wire}.", reward=0.5, done=True, won=won)

    def serve(sessions=32, **fields):
        cut = create_model("Cut", __base__=Action, **{name: (kind, ...) for name, kind in fields.items()})
        return host(create_fastapi_app(Wires, cut, Seen, max_concurrent_envs=sessions))

    return serve


def play(url, action, tasks=("0",), **options):
    suite = OpenEnvSuite(url, **{"success_field": "won", "max_steps": 2, **options})
    with closing(gym_scheduler(suite, IdleAgent(action), retries=0)) as scheduler:
        return scheduler.play([Request(task) for task in tasks])


def test_a_smoke_guide_is_trained(serve):
    options = ["env=openenv", f"env.url={serve(wire=str)}", "env.actions_field=wires", "env.success_field=won"]
    options += ["env.workers=0", "algo.steps=1", "memories=[mempi]"]
    trained = train(output_dir="run", overrides=["experiment=smoke", *options])
    trained.require_complete()
    plans = [entry for entry in read_jsonl("run/bank.jsonl") if entry["hint"][:-1].lower() in COLOURS]
    assert plans and all(entry["hint"][:-1].lower() == COLOURS[int(entry["task_id"]) % 3] for entry in plans)
    assert trained.results["mempi"]["tasks"] == 4


@pytest.mark.variant
def test_the_default_worker_fits_a_server_with_one_session(serve):
    options = ["env=openenv", f"env.url={serve(sessions=1, wire=str)}", "env.success_field=won"]
    (row,) = evaluated(*options, "env.tasks=12", "agent=idle", "agent.action=red")["results"]
    assert (row["tasks"], row["success"]) == (3, pytest.approx(1 / 3))


def test_text_goes_into_the_only_field_and_a_crash_is_a_fault(serve):
    url = serve(wire=str)
    won, lost = play(url, "red", ("0", "1"))
    assert won.success and (lost.outcome, lost.score) == ("failure", 0.5)
    assert won.observation == 'message: Cut a wire of box 0.\nwires: ["red", "green", "blue"]'
    assert play(url, "red", text_field="message")[0].steps[0].result == "You cut red."
    (crashed,) = play(url, "crash")
    assert crashed.fault and "the box is gone" in crashed.feedback


def test_several_fields_take_json_and_a_refused_action_is_the_agents_mistake(serve):
    url = serve(wire=str, force=int)
    (won,) = play(url, '{"wire": "red", "force": 2}')
    assert won.success and '"force"' in won.task.goal
    for action in ("red", "[]", '{"wire": "red"}'):
        (refused,) = play(url, action)
        assert refused.outcome == "failure" and [step.admissible for step in refused.steps] == [False, False]


def test_the_values_of_an_enum_are_the_admissible_actions(serve):
    with closing(OpenEnvSuite(serve(wire=Literal["red", "blue"])).make_env()) as env:
        assert env.reset(options={"task_id": "0"})[0]["actions"] == ("red", "blue")


def test_the_tools_of_an_mcp_environment_are_listed_and_called(host):
    from fastmcp import FastMCP
    from openenv.core import CallToolAction, CallToolObservation, Observation, State, create_fastapi_app
    from openenv.core.env_server import MCPEnvironment

    class Doubler(MCPEnvironment):
        state = State()
        _step_impl = None

        def __init__(self):
            tools = FastMCP("doubler")

            @tools.tool
            def double(number: int) -> int:
                return 2 * number

            super().__init__(tools)

        def reset(self, seed=None):
            return Observation()

    url = host(create_fastapi_app(Doubler, CallToolAction, CallToolObservation))
    (episode,) = play(url, '{"tool_name": "double", "arguments": {"number": 617}}')
    assert '"name": "double"' in episode.task.goal and "1234" in episode.steps[0].result


def test_what_cannot_be_played_is_refused_with_the_way_forward(serve, host, monkeypatch):
    from fastapi import FastAPI

    monkeypatch.setattr("mempi_envs.openenv_server.CAPACITY_TRIES", 2)
    url = serve(wire=str)
    OpenEnvSuite(url, {"unseeded": True}, allow_unseeded=True).check()
    for suite, message in [
        (OpenEnvSuite(url, {"unseeded": True}), "the same seed in two ways"),
        (OpenEnvSuite(url, text_field="mesage"), "env.text_field=mesage .* 'message'"),
        (OpenEnvSuite(url, actions_field="message"), "must name a list"),
        (OpenEnvSuite(url, action_field="cable"), "is none of: wire"),
        (OpenEnvSuite(host(FastAPI())), "cannot play the OpenEnv server .*404"),
    ]:
        with pytest.raises(MempiError, match=message):
            suite.check()
    with pytest.raises(MempiError, match="max_concurrent_envs"):
        play(serve(sessions=1, wire=str), "red", ("0", "1"))
    with pytest.raises(MempiError, match="must start with http"):
        OpenEnvSuite("wires")
