"""Each extension point, filled from outside by `_target_` and by an object, and the typed configs."""

import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import pytest
import torch
from helpers import Doors, Parrot, config, read_jsonl
from hydra import compose, initialize_config_module
from safetensors.torch import load_file

from mempi import (
    Advantages,
    BaseAgent,
    BaseMemory,
    BaseSuite,
    Context,
    Episode,
    Guidance,
    Hint,
    MempiError,
    Request,
    Rollout,
    Task,
)
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.suite import SplitSuite
from mempi.utils.imports import locate
from mempi_configs.compose import load_config
from mempi_configs.schema import DistillConfig, GrpoConfig, GuideConfig, PpoConfig, TrainConfig
from mempi_envs.text.errands import Errands
from mempi_eval import evaluate
from mempi_train import Algorithm, Grpo, train

SMOKE = ["experiment=smoke", "collect.source=explore"]
HEARD = []


class Coins(Rollout):
    """Any hint wins."""

    def __init__(self, count=4):
        self.suite = SplitSuite(
            {split: [f"{split}{n}" for n in range(count)] for split in ("train", "validation", "test")}
        )

    def open_tasks(self, task_ids):
        yield from ((place, Context(Task(each, each), "")) for place, each in enumerate(task_ids))

    def play(self, requests):
        for place, each in enumerate(requests):
            yield (
                place,
                Episode(
                    Task(each.task_id, each.task_id), "", (), "success" if each.hint else "failure", hint=each.hint
                ),
            )


class Password:
    def write(self, tries):
        return [[Hint("x", tuple(each))] for each in tries]


class Always(BaseMemory):
    def advise(self, contexts):
        return [Guidance("x") for _ in contexts]


class Doubled(Grpo):
    def loss(self, batch):
        batch.metrics["branches"] = len(batch.branches)
        return 2 * super().loss(batch)


def seven(episode, length_share):
    return 7.0


def flat(rewards, spoke):
    HEARD.append("advantage")
    return Advantages([0.0] * len(rewards), [1.0] * len(rewards))


def listen(stage, step, metrics):
    HEARD.append((stage, step))


def by_target():
    names = {"env": "Doors", "agent": "Parrot", "hinter": "Password", "algo": "Doubled", "algo.reward": "seven"}
    names |= {"algo.advantage": "flat", "+memory.mine": "Always", "+callbacks.mine": "listen"}
    options = ["env=custom", "env.workers=0", *(f"{key}._target_={__name__}.{name}" for key, name in names.items())]
    return train(output_dir="out", overrides=[*SMOKE, *options, "memories=[none,mine]", "max_tasks.test=2"])


def by_object():
    return train(
        output_dir="out",
        overrides=[*SMOKE, "memories=[none,mine]"],
        env=Doors(),
        agent=Parrot(),
        hinter=Password(),
        reward=seven,
        advantage=flat,
        algorithm=Doubled(),
        memories={"mine": Always()},
        callbacks=[listen],
    )


@pytest.mark.parametrize("run", [by_target, by_object])
def test_every_part_can_be_the_users(run):
    HEARD.clear()
    results = run().results
    assert [results[name]["by_kind"]["locked"]["success"] for name in ("none", "mine")] == [0, 1]
    assert {(row["hint"], row["hinter"]) for row in read_jsonl("out/bank.jsonl")} == {("x", "Password")}
    metrics = read_jsonl("out/metrics.jsonl")
    assert [(row["reward"], row["branches"]) for row in metrics if row["stage"] == "reinforce"] == [(7, 6)] * 2
    assert [each for each in HEARD if each != "advantage"] == [(row["stage"], row["step"]) for row in metrics]
    assert HEARD.count("advantage") == 4


@pytest.mark.parametrize(
    "how", [{"env": Coins(3)}, {"overrides": ["env=custom", f"env._target_={__name__}.Coins", "+env.count=3"]}]
)
def test_a_rollout_of_the_users_own(how):
    how = {**how, "overrides": ["tokenizer=tiny", *how.get("overrides", ())]}
    results = evaluate(output_dir="out", memories={"mine": Always()}, **how).results
    assert {name: (row["tasks"], row["success"]) for name, row in results.items()} == {"none": (3, 0), "mine": (3, 1)}


def test_an_algorithms_tensors_are_saved_and_what_cannot_be_is_refused():
    class Counting(Grpo):
        count = torch.zeros(1)

        def after_update(self, groups, step):
            super().after_update(groups, step)
            self.count = self.count + 1

        def state_dict(self):
            return {"count": self.count}

    class Opaque(Grpo):
        def state_dict(self):
            return {"file": Path()}

    options = ["experiment=smoke", "memories=[]"]
    train(output_dir="out", overrides=options, algorithm=Counting())
    assert load_file("out/checkpoints/step-000002/trainer.safetensors")["algorithm/count"] == 2
    with pytest.raises(MempiError, match="only tensors and JSON values"):
        train(output_dir="other", overrides=options, algorithm=Opaque())


@pytest.mark.parametrize(
    ("option", "message"),
    [("+algo._target_=no.Such", "cannot import algo._target_"), ("algo._target_=helpers.Parrot", "must subclass")],
)
def test_a_wrong_algorithm_is_refused_before_any_work(option, message):
    with pytest.raises(MempiError, match=message):
        train(output_dir="out", overrides=["experiment=smoke", option])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (BaseMemory, "obsreve"),
        (BaseAgent, "end_epsiode"),
        (BaseSuite, "soluton"),
        (SplitSuite, "solutions"),
        (Algorithm, "statedict"),
    ],
)
def test_a_misspelt_hook_is_an_error(base, name):
    with pytest.raises(MempiError, match="did you mean"):
        type("Mine", (base,), {name: lambda self: None})


def test_a_stateful_agent_tells_episodes_apart_and_hears_each_end():
    class Counter(BaseAgent):
        def __init__(self):
            self.turns, self.ended = {}, []

        def act(self, turns):
            for turn in turns:
                self.turns[turn.episode_id] = self.turns.get(turn.episode_id, 0) + 1
            return [ValueError() if turn.hint and turn.history else "wait" for turn in turns]

        def end_episode(self, episode_id, episode):
            self.ended.append((self.turns.pop(episode_id), episode.outcome))

    agent, suite = Counter(), Errands()
    task = suite.task_ids("train")[0]
    gym_scheduler(suite, agent, max_steps=2, retries=0).play([Request(task), Request(task), Request(task, "break")])
    assert sorted(agent.ended) == [(2, "failure"), (2, "failure"), (2, "fault")] and not agent.turns


def test_another_target_keeps_only_the_options_that_it_takes():
    def weighted(**options):
        return config(*(f"algo.reward.{key}={value}" for key, value in options.items())).algo.reward

    assert list(weighted(_target_=f"{__name__}.seven")) == ["_target_"]
    assert weighted(_target_="mempi.objective.rewards.outcome_minus_length")["length_weight"] == 0.25
    assert "length_weight" in weighted(_target_=f"{__name__}.seven", length_weight=1)  # so that building refuses it


def test_the_typed_config_has_the_commands_defaults_and_overrides_win():
    assert load_config("train", config=TrainConfig()) == config() and config().algo == GrpoConfig()
    typed = TrainConfig(
        seed=3, algo=PpoConfig(steps=7, clip=0.3), guide=GuideConfig(model="m"), distill=DistillConfig(False)
    )
    same = config("seed=3", "algo=ppo", "algo.steps=9", "algo.clip=0.3", "guide.model=m", "distill.enabled=false")
    assert load_config("train", ["algo.steps=9"], typed) == same and same.tokenizer == "m"
    assert asdict(load_config("train", config=same)) == asdict(same)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": ["algo.stepz=3"]}, "algo.stepz"),
        ({"overrides": ["algo=gpro"]}, "grpo_coupled"),
        ({"overrides": ["algo.steps=many"]}, "algo.steps"),
        ({"overrides": ["what?"]}, r"what\?"),
        ({"overrides": "seed=1"}, "must be a list"),
        ({"run": len}, "give the tasks"),
        ({"run": len, "tasks": list("abcdefghijklmnop")}, r"must take \(task, hint\)"),
        ({"run": max, "tasks": ["a"], "env": Doors()}, "not both"),
        ({"run": lambda task, hint: 1, "tasks": ["a"]}, "has no tasks; give more"),
        ({"tasks": ["a"]}, "give your function"),
        ({"memories": ["none"]}, "maps names to objects"),
    ],
)
def test_a_wrong_call_gives_one_message(arguments, message):
    with pytest.raises(MempiError, match=message):
        train(**arguments)


def test_a_call_from_inside_another_hydra_application():
    with initialize_config_module("mempi_configs", version_base="1.3"):
        assert evaluate(env=Coins(), output_dir="out", overrides=["tokenizer=tiny"]).results
        assert compose("eval").split == "test"


def test_a_target_may_be_defined_in_the_main_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    script.Mine = object()
    assert locate("env._target_", "__main__.Mine") is script.Mine
