"""A world small enough for the tiny model to learn, and shortcuts to the commands' jobs."""

import json
from pathlib import Path

import torch

from mempi import Reply
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi_configs.compose import load_config
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_eval import evaluate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_POLICY = "algo.on_policy=true"
DOORS = ("env=custom", "env._target_=helpers.Doors", "env.workers=0", "agent=custom", "agent._target_=helpers.Parrot")


def config(*overrides, name="train"):
    return load_config(name, overrides)


def evaluated(*overrides):
    evaluate(config=config("output_dir=out", "tokenizer=tiny", *overrides, name="eval"))
    return json.loads(Path("out/results.json").read_text())


def tiny_guide(lora=True, dtype="float32", **prompt):
    torch.manual_seed(0)
    shape = PromptFormat(**{"template": "{task}{observation}>", "max_hint_tokens": 6, **prompt})
    return Guide.create("tiny", shape, Lora() if lora else None, DEVICE, dtype)


def shake(guide, size=0.02):
    """Moves every trainable weight, as training would."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in [*guide.trainable_weights().values(), *guide.head.parameters()]:
            weight += size * torch.randn(weight.shape, generator=generator).to(weight.device)
    return guide


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Doors(SplitSuite):
    """A locked door opens to the password "x". An open door is passed only by an agent that says nothing."""

    name = "doors"

    def __init__(self):
        numbers = {"train": range(8), "validation": (8,), "test": (9,)}
        super().__init__({s: [f"{n} {door}" for n in ns for door in ("locked", "open")] for s, ns in numbers.items()})

    def make_env(self):
        return DoorsEnv(self.task_ids("all"), max_steps=1)

    def kind(self, task_id):
        return task_id.split()[1]


class DoorsEnv(TextEnv):
    shows_outcome = True

    def begin(self, task_id):
        self.password = "x" if "locked" in task_id else ""
        return task_id, Scene("")

    def perform(self, action):
        won = action == self.password
        return Scene("", reward=float(won), won=won, lost=not won)


class Parrot:
    """Says its hint."""

    deterministic = True

    def __init__(self):
        self.turns = []

    def act(self, turns):
        self.turns += turns
        return [turn.hint or "" for turn in turns]


class Scripted:
    """A language model that answers each last message with a function of it."""

    def __init__(self, answer):
        self.answer, self.prompts = answer, []

    def complete(self, conversations, **_):
        asked = [messages[-1]["content"] for messages in conversations]
        self.prompts += asked
        return [Reply(self.answer(prompt), 10) for prompt in asked]
