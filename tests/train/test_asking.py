"""A guide that is also asked during the episode."""

import json
from pathlib import Path

import pytest
from helpers import Parrot, config

from mempi import Guidance, Guide
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_train.launching import run_training


class Corridor(SplitSuite):
    """The first door opens to silence. The second is seen only then, and wants a password."""

    name = "corridor"

    def __init__(self):
        super().__init__({"train": list("01234567"), "validation": ["8"], "test": ["9"]})

    def make_env(self):
        return CorridorEnv(self.task_ids("all"), max_steps=3)


class CorridorEnv(TextEnv):
    def begin(self, task_id):
        self.passed = False
        return task_id, Scene("open")

    def perform(self, action):
        if not self.passed:
            self.passed = True
            return Scene("locked", lost=bool(action), understood=True)
        return Scene("locked", reward=float(action == "x"), won=action == "x", understood=True, error=action != "x")


@pytest.mark.parametrize(
    ("rule", "asked_after", "hints"),
    [
        ({}, [], [None] * 3),
        ({"ask_every": 1}, [1, 2], [None, "y", "y"]),
        ({"ask_after_error": True}, [2], [None, None, "y"]),
    ],
)
def test_when_the_memory_is_asked_and_silence_keeps_the_last_hint(rule, asked_after, hints):
    asked = []

    def advise(contexts):
        asked.append(len(contexts[0].history))
        return [Guidance("y" if len(asked) == 1 else None)]

    scheduler = gym_scheduler(Corridor(), Parrot(), **rule)
    (episode,) = scheduler.play([Request("0")], rollout=scheduler.rollout.with_memory(advise))
    assert (asked, [step.hint for step in episode.steps]) == (asked_after, hints)
    assert episode.hints == ["y"] * bool(rule)


def test_branches_replay_the_prefix_without_the_agent(monkeypatch):
    scheduler = gym_scheduler(Corridor(), agent := Parrot(), retries=0)
    prefix = scheduler.play([Request("0")])[0].steps[:1]
    agent.turns.clear()
    helped, silent = scheduler.play([Request("0", "x", prefix), Request("0", None, prefix)])
    assert helped.steps[:1] == silent.steps[:1] == prefix and (helped.success, silent.success) == (True, False)
    assert all(turn.history for turn in agent.turns)
    monkeypatch.setattr(CorridorEnv, "perform", lambda *_: Scene("changed"))
    assert scheduler.play([Request("0", "z", prefix)])[0].fault


def test_the_guide_learns_to_wait_for_the_moment():
    rows = [f"{task},{seen},{hint}" for task in "01234567" for seen in ("open", "locked") for hint in "xyy"]
    Path("hints.csv").write_text("\n".join(["task,observation,hint", *rows]))
    options = [
        "env=custom",
        f"env._target_={__name__}.Corridor",
        "env.workers=0",
        "agent=custom",
        "agent._target_=helpers.Parrot",
    ]
    options += ["guide=tiny", 'guide.prompt.template="{task}{observation}"', "guide.prompt.max_hint_tokens=3"]
    options += ["bank=hints.csv", "distill.epochs=20", "distill.learning_rate=5e-3", "algo.learning_rate=1e-3"]
    options += ["algo.imitation_weight=0"]
    run_training(
        config(
            *options,
            "algo.entropy_weight=0.02",
            "rollout.ask_every=1",
            "output_dir=run",
            "memories=[none,distilled,mempi]",
        )
    )
    guide = Guide.from_pretrained("run/guide")
    assert [guide.advise("9", seen).text for seen in ("open", "locked")] == [None, "x"]
    assert [row["success"] for row in json.loads(Path("run/results.json").read_text())["results"]] == [0, 0, 1]
