"""`env=crafter` on the real game, in small worlds, and the planner that stands in for a slow agent."""

from contextlib import closing

import pytest
from conftest import need_module, variant
from helpers import config, read_jsonl

from mempi import MempiError, Observation, Task, Turn
from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi.utils.images import open_image
from mempi_envs.crafter.planner import ErringPlanner
from mempi_envs.crafter.recipes import SKILLS
from mempi_envs.crafter.suite import Crafter
from mempi_train import train

SMALL = {"worlds": 4, "size": 32}


@pytest.fixture(autouse=True)
def _crafter_extra():
    need_module("crafter")


def play(suite, agent, requests):
    with closing(gym_scheduler(suite, agent, retries=0)) as scheduler:
        return scheduler.play(requests)


def test_the_recipes_are_the_games_own():
    from crafter import constants

    assert {skill.achievement for skill in SKILLS.values()} == set(constants.achievements) - {"eat_plant"}
    needs = {f"place_{thing}": rule["uses"] for thing, rule in constants.place.items()}
    needs |= {f"make_{t}": rule["uses"] | dict.fromkeys(rule["nearby"], 1) for t, rule in constants.make.items()}
    needs |= {f"collect_{min(rule['receive'])}": rule["require"] for rule in constants.collect.values()}
    assert all(skill.needs == needs.get(skill.achievement, {}) for skill in SKILLS.values())


@pytest.mark.parametrize(("size", "achievements"), [(32, ["make_iron_sword", "defeat_skeleton"]), variant(64, [])])
def test_the_reference_earns_each_achievement_and_an_idle_agent_none(size, achievements):
    suite = Crafter(achievements, size=size)
    requests = [Request(task_id) for task_id in suite.task_ids("all") if task_id.endswith("/1")]
    assert [each.task.id for each in play(suite, ReferenceAgent(suite), requests) if not each.success] == []
    idle = play(suite, IdleAgent(), requests)
    assert {(each.outcome, len(each.steps)) for each in idle} == {("failure", 3)}


def test_no_world_is_in_two_splits():
    worlds = [{each.split("/")[1] for each in Crafter().task_ids(split)} for split in ("train", "validation", "test")]
    assert list(map(len, worlds)) == [12, 3, 5] and len(set().union(*worlds)) == 20


def test_a_game_repeats_through_the_night_whether_or_not_it_is_watched():
    from mempi_envs.crafter.game import new_game

    def frames(every):
        game = new_game(0, 32)
        for step in range(300):
            game.player.health = 9
            game.act("noop")
            if step % every == 0:
                game.frame()
        return game.frame(), [game.at((x, y)) for x in range(32) for y in range(32)]

    assert frames(50) == frames(1000) == frames(1000)


def test_a_skill_shows_its_result_in_words_and_in_the_frame():
    env = Crafter(**SMALL).make_env()
    start, _ = env.reset(options={"task_id": "place_table/0"})
    seen, _, _, _, info = env.step("place table")
    assert seen["text"].startswith("Failed: it needs 2 wood.") and info["error"] and info["understood"]
    assert not env.step("fly")[-1]["understood"]
    seen, *_ = env.step("Chop_Trees")
    assert "You have: 3 wood." in seen["text"] and seen["screenshot"] != start["screenshot"]
    assert open_image(seen["screenshot"], 512).size == (144, 144)
    seen, reward, terminated, _, info = env.step("place table")
    assert (reward, terminated, info["success"]) == (1, True, True) and "1 wood, 1 table" in seen["text"]


def test_the_planner_errs_alone_and_takes_good_and_bad_advice():
    suite, task = Crafter(**SMALL), "make_wood_pickaxe/0"
    hints = [None, "Chop trees, then place table, then make wood pickaxe.", "Mine coal, or drink water."]
    alone, helped, misled = play(suite, ErringPlanner(error_rate=1), [Request(task, hint) for hint in hints])
    assert not alone.success and helped.success and misled.steps[0].action == "drink water"
    assert play(suite, ErringPlanner(error_rate=0), [Request(task)])[0].success
    with pytest.raises(MempiError, match="plays only env=crafter"):
        ErringPlanner().act([Turn(Task("a", "Tidy up."), "", (), Observation(""))])


@pytest.mark.parametrize("wrong", [{"achievements": ["eat_plant"]}, {"size": 4}, {"worlds": 1}, {"max_failures": 0}])
def test_wrong_options_are_named(wrong):
    with pytest.raises(MempiError, match=f"env.{min(wrong)}"):
        Crafter(**wrong)


def test_a_smoke_guide_is_trained():
    options = ["env=crafter", "env.worlds=4", "env.size=32", "env.achievements=[collect_wood,place_table]"]
    options += ["agent=erring_planner", "algo.steps=1", "memories=[none,retrieval,mempi]"]
    trained = train(output_dir="run", overrides=["experiment=smoke", *options])
    trained.require_complete()
    assert "Chop trees, then place table." in [entry["hint"] for entry in read_jsonl("run/bank.jsonl")]
    assert trained.results["retrieval"]["success"] == 1 and trained.results["mempi"]["tasks"] == 2


@pytest.mark.variant
def test_the_experiment_keeps_the_settings_of_errands():
    crafter, errands = (config(f"experiment={name}").memory for name in ("crafter", "peam"))
    for name in ("peam", "peam_shared", "peam_cloning"):
        changed = {key for key, value in crafter[name].items() if value != errands[name][key]}
        assert changed == {"model", "sees_frames", "hands_back", "fit_by_trigger"}
