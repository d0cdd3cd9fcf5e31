import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import Doors, Parrot, tiny_guide

from mempi import Action, Context, Episode, Observation, Step, Task, Turn
from mempi.memory.peam import fast, trigger
from mempi.memory.peam.memory import Peam
from mempi.memory.peam.mining import mine
from mempi.memory.peam.preference import Choice, preference_loss, totals, train_choices
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Entry
from mempi_envs.base import SplitSuite

GOALS = {"tea": "brew the green tea {}", "car": "park a small car {}", "dog": "walk our old dog {}"}


def peam(**options):
    return Peam("tiny", **{"embedding_model": "tiny", "epochs": 40, "learning_rate": 1e-2, "max_tokens": 4, **options})


def episode(goal, actions, won, tokens=0):
    steps = tuple(Step(action, "ok", tokens=tokens) for action in actions)
    return Episode(Task(goal, goal), "", steps, "success" if won else "failure")


def turn(goal):
    return Turn(Task(goal, goal), "", (), Observation("", ("t", "c", "d")), hint="slow")


def teach(memory, category):
    memory.episodes[category] += [episode(GOALS[category].format(n), category[0], True) for n in range(4)]
    memory.consolidate(category)


def test_pairs_come_from_where_a_failure_left_the_path():
    tries = [episode("a", "xq", False), episode("a", "xyz", True), episode("a", "w", False), episode("b", "x", False)]
    assert [(each.action, each.mistake) for each in mine(tries)] == [("x", "w"), ("y", "q"), ("z", "")]


def test_an_error_is_a_mistake_even_in_a_success_and_is_never_cloned():
    clean, erring = episode("a", "xy", True), episode("a", "qxy", True)
    erring = replace(erring, steps=(Step("q", "no", error=True), *erring.steps[1:]))
    assert [(each.action, each.mistake) for each in mine([erring, clean])] == [("x", "q"), ("y", "")]
    assert [each.action for each in mine([erring])] == ["x", "y"]


def test_the_loss_is_cloning_plus_dpo():
    scores, before = torch.tensor([[-1.0, -3.0], [-2.0, 0.0]]), torch.tensor([0.5, 0.0])
    found = preference_loss(scores, before, torch.tensor([True, False]), tokens=6, choices=2, beta=0.1, weight=2.0)
    assert found.item() == pytest.approx(3 / 6 + 2 * math.log(1 + math.exp(-0.15)) / 2)


def test_a_pair_weighs_no_more_where_pairs_are_rare(monkeypatch):
    first_losses = []

    class FirstLoss:
        def __init__(self, engine, numbers, loss_terms):
            self.run = lambda: first_losses.append(sum(term().item() for term in loss_terms(numbers)))

    monkeypatch.setattr("mempi.memory.peam.preference.SftLoop", FirstLoss)
    for pairs in (0, 1, 4):
        train_choices(tiny_guide(), [Choice([5, 6], [7, 0], [8, 0] * (n < pairs)) for n in range(4)], 0.1, 1.0)
    cloning, one_pair, all_pairs = first_losses
    assert (one_pair - cloning, all_pairs - cloning) == pytest.approx((math.log(2) / 4, math.log(2)), abs=1e-4)


def test_pairs_push_the_mistake_further_down_than_cloning_does():
    def margin(weight):
        guide, choice = tiny_guide(), Choice([5, 6], [7, 0], [8, 0])
        train_choices(guide, [choice], 0.1, weight, epochs=20, learning_rate=3e-3, batch_size=1, seed=0)
        return -totals(guide, [(choice.prompt, reply) for reply in choice[1:]]).diff().item()

    assert margin(10.0) > margin(0.0) + 0.5 > 0.5


@pytest.mark.parametrize("isolated", [True, False])
def test_training_one_category_leaves_the_others_unchanged(isolated):
    memory = peam(isolated=isolated)
    teach(memory, "tea")
    asked = [turn(GOALS["tea"].format(9))]
    before = memory.fast.act(memory._adapter("tea"), asked)
    teach(memory, "car")
    teach(memory, "dog")
    assert before[0][0] == "t" and (memory.fast.act(memory._adapter("tea"), asked) == before) == isolated


def test_a_turn_is_ranked_once_until_its_adapter_changes(monkeypatch):
    memory, scored = peam(), []
    teach(memory, "tea")
    memory.save(Path("saved"))
    monkeypatch.setattr(fast, "totals", lambda guide, pairs: scored.append(len(pairs)) or totals(guide, pairs))
    asked = turn(GOALS["tea"].format(9))
    fewer = replace(asked, observation=Observation("", ("c", "d")))
    (first,) = memory.fast.act("of tea", [asked])
    again, narrowed = memory.fast.act("of tea", [asked, fewer])
    assert again == first and again[0].tokens == first[0].tokens and narrowed[0] != "t" and scored == [3, 2]

    memory.episodes["tea"] = [episode(GOALS["tea"].format(n), "d", True) for n in range(4)]
    memory.consolidate("tea")
    assert memory.fast.act("of tea", [asked])[0][0] == "d"
    memory.load(Path("saved"))
    assert memory.fast.act("of tea", [asked]) == [first]


def test_the_router_falls_back_to_the_slow_agent():
    memory, loaded = peam(), peam()
    teach(memory, "tea")
    teach(memory, "car")
    memory.episodes["dog"] += [episode(GOALS["dog"].format(n), "d", False) for n in range(4)]
    memory.save(Path("saved"))
    loaded.load(Path("saved"))
    turns = [turn(goal.format(9)) for goal in [*GOALS.values(), "something else entirely"]]
    assert loaded.wrap(Parrot()).act(turns) == ["t", "c", "slow", "slow"]


def test_the_fast_module_is_sampled_and_only_a_retry_goes_to_the_slow_agent():
    memory, asked = peam(min_confidence=0.0).wrap(Parrot()), turn(GOALS["tea"].format(9))
    teach(memory, "tea")
    hot = [replace(asked, temperature=100.0, seed=seed) for seed in range(20)]
    for attempt, actions in [(1, {"slow"}), (0, {"t", "c", "d"})]:
        memory.advise([Context(asked.task, "", attempt)])
        assert set(memory.act(hot)) == actions


def test_the_fast_module_acts_where_the_agent_needed_a_hint():
    play, memory = TrainingRollouts(gym_scheduler(Doors(), Parrot())), peam(epochs=20, min_confidence=0.3)
    memory.fit([Entry(f"{n} locked", "", "x", f"{n} locked") for n in range(8)], play)
    locked = play(memory, "validation")[0]
    assert locked.success and not locked.hints and memory.probes["locked"] == [1, 1]


@pytest.mark.parametrize("hands_back", [True, False])
def test_an_error_of_the_fast_module_hands_that_episode_back(hands_back):
    memory = peam(min_confidence=0.0, hands_back=hands_back, epochs=1).wrap(Parrot())
    teach(memory, "tea")

    def slow_takes(errors):
        """For the episodes a and b, after steps of which those in `errors` went wrong."""
        histories = {name: tuple(Step("t", "ok", error=bool(e)) for e in each) for name, each in errors.items()}
        turns = [replace(turn(GOALS["tea"].format(9)), history=h, episode_id=name) for name, h in histories.items()]
        return [action == "slow" for action in memory.act(turns)]

    assert slow_takes({"a": [], "b": []}) == [False, False]
    assert slow_takes({"a": [1], "b": [0]}) == [hands_back, False]
    assert slow_takes({"a": [1, 0], "b": [0, 0]}) == [hands_back, False]


@pytest.mark.parametrize("tasks", [9, 10])
def test_fitting_by_the_trigger_consolidates_only_after_a_full_window(tasks, caplog):
    doors, locked = Doors(), [f"{n} locked" for n in range(tasks)]
    SplitSuite.__init__(doors, {"train": locked, "validation": ["20 locked"], "test": ["21 locked"]})
    play, memory = TrainingRollouts(gym_scheduler(doors, Parrot())), peam(epochs=20, fit_by_trigger=True)
    memory.fit([Entry(task, "", "x", task) for task in locked], play)
    fired = tasks == trigger.WINDOW
    assert memory.triggered == ["locked"] * fired and play(memory, "validation")[0].success == fired
    assert ("never fired" in caplog.text) != fired


def test_a_loaded_memory_triggers_when_the_saved_one_would_have():
    play = TrainingRollouts(gym_scheduler(Doors(), Parrot()))
    *earlier, last = (episode(f"{n} locked", "x", True) for n in range(trigger.WINDOW))
    memory, loaded = peam(epochs=1), peam(epochs=1)
    memory.attach(play)
    for each in earlier:
        memory.observe(each)
    memory.save(Path("saved"))
    loaded.load(Path("saved"))
    loaded.attach(play)
    loaded.observe(last)
    assert (memory.triggered, loaded.triggered) == ([], ["locked"])


def test_the_fast_modules_tokens_are_not_weighed_against_a_scripts_steps():
    memory = peam()
    memory.episodes["tea"] = [episode("tea", "ab", True), episode("more tea", "ab", True, tokens=500)]
    memory.episodes["car"] = [episode("car", "abc", True)]
    assert [memory._candidate(name).cost for name in ("tea", "car")] == [2, 3]


def test_the_z_test_and_the_worthiness():
    calm = [False] * 18 + [True] * 2
    assert trigger.failures_rose(calm + [True] * 4 + [False] * 6) and not trigger.failures_rose(
        calm + [True] * 3 + [False] * 7
    )
    assert not trigger.failures_rose([True] * 30)
    found = trigger.worthiness({"a": trigger.Candidate(10, 1, 0, 0), "b": trigger.Candidate(5, 0.5, 1, 1)})
    assert found == pytest.approx({"a": 0.7, "b": 0.05})


def test_the_trigger_fires_alike_on_streams_of_different_scale(monkeypatch):
    def firings(scale):
        memory, rng, fired = peam(), random.Random(0), []
        memory.attach(type("Play", (), {"kind": staticmethod(lambda task_id: task_id.split()[3])})())
        monkeypatch.setattr(memory.fast, "teach", lambda name, *_, **__: fired.append((number, name)))
        for number in range(180):
            category = list(GOALS)[number % 3]
            won, cost = rng.random() > (0.1 if number < 120 else 0.8), {"tea": 9, "car": 1, "dog": 7}[category]
            memory.observe(episode(GOALS[category].format(number), [Action("a")], won, cost * scale))
        return fired

    small = firings(1)
    assert small == firings(1000) and any(number >= 120 for number, _ in small)
    assert not any(40 < number < 120 and name != "of car" for number, name in small)
