"""TextWorldExpress, on its real simulator."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium
import psutil
import pytest
from conftest import need, need_module
from gymnasium.utils.env_checker import check_env
from helpers import evaluated

from mempi import MempiError
from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.errors import UnavailableError
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import SPLITS, Request
from mempi_envs.text import express_games
from mempi_envs.text.express import GAMES, TextworldExpress

FEW = {"train_games": 2, "validation_games": 1, "test_games": 1}
ONE_ROOM = {"numLocations": 1, "numItemsToPutAway": 1}


def jvms():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "java"]


@pytest.fixture(autouse=True)
def _no_jvm_is_left():
    need_module("textworld_express")
    need(shutil.which("java"), "Java")
    yield
    assert not jvms()


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return str(tmp_path_factory.mktemp("games"))


def play(suite, agent, tasks=None, **options):
    with closing(gym_scheduler(suite, agent, **options)) as scheduler:
        return scheduler.play(list(map(Request, tasks or suite.task_ids("all"))))


@pytest.mark.parametrize(("game", "params"), [*((game, {}) for game in GAMES), ("simonsays", {"memorization": True})])
def test_gold_paths_win_and_doing_nothing_does_not(game, params, cache_dir):
    suite = TextworldExpress(game, params, **FEW, cache_dir=cache_dir)
    requests = list(map(Request, suite.task_ids("all")))
    with closing(gym_scheduler(suite, ReferenceAgent(suite))) as scheduler:
        for episode in scheduler.play(requests):
            assert episode.success and episode.score == pytest.approx(1) and episode.task.goal and episode.observation
            assert [step.action for step in episode.steps if step.admissible] == suite.solution(episode.task.id)
        assert {episode.outcome for episode in play(suite, IdleAgent(), max_steps=3)} == {"failure"}


def test_the_games_are_the_benchmarks_own_and_gold_paths_repeat(cache_dir):
    from textworld_express import TextWorldExpressEnv

    suite = TextworldExpress(**FEW, cache_dir=cache_dir)
    assert [suite.task_ids(split) for split in SPLITS[:3]] == [["train/0", "train/1"], ["dev/10000"], ["test/20000"]]
    assert TextworldExpress(**FEW, cache_dir="elsewhere").fingerprint() == suite.fingerprint()
    (ours,) = play(suite, ReferenceAgent(suite), ["test/20000"])
    theirs = TextWorldExpressEnv()
    try:
        start, info = theirs.reset(20000, "test", "twc", "")
        assert (ours.task.goal, ours.observation) == (info["taskDescription"], start.strip())
        for step in ours.steps:
            text, reward, _, info = theirs.step(step.action)
            assert (step.result, step.reward) == (text.strip(), reward)
        assert info["tasksuccess"]
    finally:
        theirs.close()
        psutil.wait_procs(jvms(), 60)


def test_no_game_is_listed_twice_in_a_split_or_across_them(monkeypatch, caplog):
    monkeypatch.setattr(express_games, "SEEDS_PER_FOLD", 40)
    # A game of one step has few forms, and every fold has all of them.
    suite = TextworldExpress("simonsays", {"gameLength": 1}, train_games=40, validation_games=5, test_games=5)
    starts = [episode.observation for episode in play(suite, IdleAgent(), max_steps=1)]
    assert 10 < len(starts) == len(set(starts)) < 50
    assert f"only {len(starts) - 10} different games left for train, not 40" in caplog.text


def test_one_private_jvm_plays_all_episodes_and_is_replaced_if_it_dies(cache_dir):
    suite = TextworldExpress(**FEW, cache_dir=cache_dir)
    seen = []

    class Killing(ReferenceAgent):
        def act(self, turns):
            if not seen:
                (jvm,) = jvms()
                listening = [each.laddr.ip for each in jvm.net_connections() if each.status == psutil.CONN_LISTEN]
                seen.append((len(turns), listening, jvm.cmdline()))
                jvm.kill()
            return super().act(turns)

    assert all(episode.success for episode in play(suite, Killing(suite), retries=1))
    ((at_once, (address,), command),) = seen
    assert at_once == 4 and "--enable-auth" in command
    assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_a_loss_ends_the_game_and_any_text_may_be_tried(cache_dir):
    with closing(gymnasium.make("mempi/TextWorldExpress-v0", game="simonsays", **FEW, cache_dir=cache_dir)) as env:
        check_env(env.unwrapped)
        seen, _ = env.reset(options={"task_id": "train/0"})
        assert env.step('"\\\n\ud800')[0]["text"] == "Nothing happens."
        wrong = next(action for action in seen["actions"] if action not in seen["text"])
        _, reward, terminated, _, info = env.step(f" {wrong.upper()}")
        assert (reward, terminated, info["success"], info["understood"]) == (-1, True, False, True)


def test_the_command_takes_the_games_parameters():
    few = [f"env.{name}={count}" for name, count in FEW.items()]
    params = [f"+env.params.{name}={value}" for name, value in ONE_ROOM.items()]
    options = ["env=textworld_express", *few, *params, "env.max_steps=3", "split=all", "memories=[none]"]
    (row,) = evaluated(*options, "agent=reference")["results"]
    assert (row["tasks"], row["success"]) == (4, 1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_jvm_outlives_a_stopped_run(stop, cache_dir):
    program = (
        "from mempi_envs.text.express import TextworldExpress\n"
        f"env = TextworldExpress(**{FEW}, cache_dir={cache_dir!r}).make_env()\n"
        "env.reset()\n"
        "try:\n"
        "    print(flush=True)\n"
        "    while True: env.reset()\n"
        "except KeyboardInterrupt: pass\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as run:
        run.stdout.readline()
        (jvm,) = jvms()
        os.kill(run.pid, stop)
        assert not run.communicate(timeout=60)[1]
    deadline = time.monotonic() + 60
    while jvm.is_running() and jvm.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game": "zork"}, "env.game must be one of twc"),
        ({"test_games": 1001}, "env.test_games must be from 1 to 1,000"),
        ({"max_steps": 0}, "env.max_steps must be above 0"),
        ({"params": {"numLocations": "two"}}, "env.params.numLocations must be a whole number"),
        ({"params": {"includeDoors": 2}}, "from 0 to 1, not 2"),
        ({"params": {"a=1,b": 1}}, "env.params has no"),
        ({"params": {"rooms": 1}}, "Known properties: numLocations"),
        ({"params": {"numItemsToPutAway": 0}}, "makes no game with these env.params"),
    ],
)
def test_bad_options_are_named(options, message, monkeypatch):
    monkeypatch.setattr(express_games, "WALKS", 2)
    with pytest.raises(MempiError, match=message):
        TextworldExpress(**options)


def test_a_missing_extra_or_java_is_named(monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(UnavailableError, match="apt install default-jre-headless"):
        TextworldExpress()
    Path("java").write_text("#!/bin/sh\nexit 1")
    Path("java").chmod(0o755)
    with pytest.raises(MempiError, match="java -version"):
        TextworldExpress()
    monkeypatch.setattr("mempi.errors.find_spec", lambda _: None)
    with pytest.raises(UnavailableError, match=r"\[textworld-express\]"):
        TextworldExpress()
