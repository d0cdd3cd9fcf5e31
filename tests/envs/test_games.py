"""ALFWorld and TextWorld, on their real engines."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from conftest import variant
from gymnasium.utils.env_checker import check_env

from mempi import MempiError
from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_configs.keys import identity
from mempi_envs.text.alfworld import GAME, Alfworld
from mempi_envs.text.challenges import Challenge
from mempi_envs.text.textworld import Textworld


def outcomes(suite, agent, tasks):
    return {
        episode.outcome
        for episode in gym_scheduler(suite, agent, batch_size=1, max_steps=20).play(list(map(Request, tasks)))
    }


def test_alfworld_splits(alfworld_data):
    suite = Alfworld(str(alfworld_data / "alfworld"))
    found = {split: suite.task_ids(split) for split in ("train", "validation", "test")}
    assert [(len(ids), {each.split("/")[0] for each in ids}) for ids in found.values()] == [
        (60, {"valid_train"}),
        (6, {"valid_seen"}),
        (24, {"valid_unseen"}),  # without the one that is marked unsolvable
    ]
    assert len(set(map(suite.kind, found["test"]))) == 6


def test_an_agents_games_are_in_no_split(alfworld_data):
    whole = Alfworld(str(alfworld_data / "alfworld"))
    suite = Alfworld(str(alfworld_data / "alfworld"), agent_games=20)
    assert len(suite.agent_games) == 20
    assert sorted([*suite.agent_games, *suite.task_ids("train")]) == whole.task_ids("train")
    assert suite.task_ids("test") == whole.task_ids("test")
    with pytest.raises(MempiError, match="agent_games must be from 0 to 59"):
        Alfworld(str(alfworld_data / "alfworld"), agent_games=60)


def test_a_game_that_is_played_again_starts_afresh(alfworld_data):
    suite = Alfworld(str(alfworld_data / "alfworld"))
    task, other = suite.task_ids("test")[:2]
    env = suite.make_env()

    def played(task_id):
        return [env.begin(task_id), *map(env.perform, suite.solution(task_id))]

    first = played(task)
    assert played(other)[-1].won and first[-1].won
    assert played(task) == first


UNCHANGED_ENGINE = """
import json, sys
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from textworld import EnvInfos
from textworld.envs.pddl import PddlEnv

game, *actions = sys.argv[1:]
engine = AlfredDemangler(PddlEnv(EnvInfos(admissible_commands=True)))
engine.load(game)
engine.reset()
states = [engine.step(action)[0] for action in actions]
print(json.dumps([[state.feedback.strip(), state["admissible_commands"]] for state in states]))
"""


def test_a_kept_translation_plays_as_textworlds_own_engine_does(alfworld_data, monkeypatch):
    suite = Alfworld(str(alfworld_data / "alfworld"), cache_dir="kept")
    task = next(each for each in suite.task_ids("test") if suite.kind(each) == "pick_heat_then_place_in_recep")
    arguments = list(sys.argv)
    actions = ["inventory", *suite.solution(task)]
    assert sys.argv == arguments
    command = [sys.executable, "-c", UNCHANGED_ENGINE, suite.root / task / GAME, *actions]
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    monkeypatch.delattr("fast_downward.translate.translate.pddl_to_sas")
    env = suite.make_env()
    env.begin(task)
    assert [[scene.text, list(scene.actions)] for scene in map(env.perform, actions)] == expected

    kept = next(Path("kept").glob("*/*"))
    kept.write_bytes(kept.read_bytes()[:100])
    with pytest.raises(MempiError, match=f"{kept.name} is damaged; delete it"):
        env.begin(task)


def test_a_run_from_before_alfworlds_cache_is_the_same_run():
    before = {"_target_": "mempi_envs.text.alfworld.Alfworld", "data_dir": "games"}
    assert identity({"env": before | {"cache_dir": "kept"}}) == identity({"env": before})


def test_alfworld_prefers_train_and_cuts_validation_from_it(alfworld_data):
    Path("data").mkdir()
    Path("data/train").symlink_to(alfworld_data / "alfworld/json_2.1.1/valid_train")
    Path("data/valid_train").symlink_to(alfworld_data / "alfworld_move/json_2.1.1/valid_train")
    suite = Alfworld("data")
    assert [len(suite.task_ids(split)) for split in ("train", "validation", "test")] == [51, 9, 0]
    assert len(set(suite.task_ids("all"))) == 60


@pytest.mark.parametrize(
    ("folder", "other_wording"), [variant("alfworld", "move {} to {}"), ("alfworld_move", "put {} in/on {}")]
)
def test_alfworld_plays_in_either_wording(alfworld_data, folder, other_wording):
    suite = Alfworld(str(alfworld_data / folder))
    task = next(each for each in suite.task_ids("test") if suite.kind(each) == "pick_and_place_simple")
    assert outcomes(suite, ReferenceAgent(suite), [task]) == {"success"}
    assert outcomes(suite, IdleAgent(), [task]) == {"failure"}

    env, (*before, last) = suite.make_env(), suite.solution(task)
    seen, _ = env.reset(options={"task_id": task})
    assert seen["text"].startswith("You are in the middle of a room") and seen["goal"] not in seen["text"]
    for action in before:
        env.step(action)
    words = last.split()
    assert env.step(other_wording.format(" ".join(words[1:3]), " ".join(words[-2:])))[4]["success"]


@pytest.mark.variant
def test_gymnasium_accepts_alfworld(alfworld_data):
    check_env(gymnasium.make("mempi/ALFWorld-v0", data_dir=str(alfworld_data / "alfworld_move")).unwrapped)


@pytest.mark.usefixtures("alfworld_data")
def test_a_damaged_game_is_named():
    game = Path("data/train/task/trial/game.tw-pddl")
    game.parent.mkdir(parents=True)
    game.write_text('{"solvable": true}')
    with pytest.raises(MempiError, match=r"trial/game.tw-pddl is not an ALFWorld game"):
        Alfworld("data")


@pytest.mark.usefixtures("textworld_extra")
def test_textworld():
    suite = Textworld(games=4)
    assert outcomes(suite, ReferenceAgent(suite), suite.task_ids("all")) == {"success"}
    assert outcomes(suite, IdleAgent(), suite.task_ids("all")) == {"failure"}
    env = gymnasium.make("mempi/TextWorld-v0", games=4).unwrapped
    check_env(env)

    for command in ("save", "script", "look. save", "look then save", "look\nsave"):
        env.reset(options={"task_id": "game-0"})
        assert env.step(command)[0]["text"] == "Nothing happens."
    assert Textworld(games=4, cache_dir="elsewhere").solution("game-0") == suite.solution("game-0")


@pytest.mark.usefixtures("textworld_extra")
@pytest.mark.parametrize("challenge", ["treasure_hunter", "coin_collector"])
def test_textworlds_challenges(challenge):
    suite = Challenge(challenge, levels=[4], games=4)
    assert outcomes(suite, ReferenceAgent(suite), ["level-4/0"]) == {"success"}
    assert outcomes(suite, IdleAgent(), ["level-4/0"]) == {"failure"}
    with pytest.raises(MempiError, match="levels must be from 1 to 30"):
        Challenge(challenge, levels=[0])
