from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import Doors, Parrot, tiny_guide

from mempi import Context, Episode, Guide, MempiError, Step, Task
from mempi.finetuning.sft import fine_tune
from mempi.memory.consolidating import Consolidating
from mempi.memory.guided import GuideMemory
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Entry


@pytest.fixture(autouse=True)
def _a_guide_that_is_out_of_date():
    guide = tiny_guide(max_hint_tokens=3)
    fine_tune(
        guide, [Entry(f"{n} locked", "", "y") for n in range(4)], epochs=15, learning_rate=1e-2, batch_size=4, seed=0
    )
    guide.save_pretrained("guide")


def make(**options):
    settings = {"every": 2, "hold_out": 0, "epochs": 40, "learning_rate": 1e-2, "embedding_model": "tiny", **options}
    memory = Consolidating(GuideMemory("guide"), **settings)
    memory.attach(TrainingRollouts(gym_scheduler(Doors(), Parrot())))
    return memory


def show(memory, action, *numbers):
    for number in numbers:
        task = Task(f"{number} locked", f"{number} locked", "terminal")
        memory.observe(Episode(task, "", (Step(action, "", 1.0),), "success", 1.0))


def hint(memory, number=9):
    return memory.advise([Context(Task(f"{number} locked", f"{number} locked"), "")])[0].text


def test_an_episode_serves_at_once_and_later_reaches_the_weights():
    memory = make()
    show(memory, "x", 0)
    assert (hint(memory, 0), hint(memory)) == ("x", "y")
    show(memory, "x", 1)
    version = memory.versions[1]
    assert hint(memory) == "x" and (version.accepted, version.gate[1], version.parent) == (True, 0.5, 0)
    assert version.episodes == sorted(entry.trajectories[0] for entry in memory.store.entries)


def test_the_gate_rejects_a_worse_version_and_rollback_restores_the_outputs():
    memory, original = make(replay=0), Guide.from_pretrained("guide").advise("9 locked")
    show(memory, "x", 0, 1)
    good = memory.weights.guide.advise("9 locked")
    show(memory, "z", 2, 3)
    assert [version.accepted for version in memory.versions] == [True, True, False]
    assert memory.weights.guide.advise("9 locked") == good != original
    memory.save(Path("saved"))
    for number, expected in {0: original, None: good}.items():
        loaded = make(rollback_to=number)
        loaded.load(Path("saved"))
        assert loaded.weights.guide.advise("9 locked") == expected
    with pytest.raises(MempiError, match="no version 2"):
        memory.rollback(2)


def test_a_loaded_memory_consolidates_when_the_saved_one_would_have():
    memory = make(epochs=1)
    show(memory, "x", 0)
    memory.save(Path("saved"))
    loaded = make(epochs=1)
    loaded.load(Path("saved"))
    show(loaded, "x", 1)
    assert [len(version.episodes) for version in loaded.versions] == [0, 2]


def test_it_is_rebuilt_without_a_source():
    memory = make(tolerance=1, replay=0, every=1)
    show(memory, "x", 0)
    show(memory, "z", 1)
    show(memory, "x", 2)
    poison = memory.versions[2].episodes
    memory.save(Path("saved"))
    rebuilt = make(tolerance=1, without=["1 locked"])
    rebuilt.load(Path("saved"))
    newest = rebuilt.versions[rebuilt.current]
    assert (newest.number, newest.parent) == (4, 1) and not set(poison) & {*newest.episodes, *newest.replayed}
    assert (hint(memory, 1), hint(rebuilt, 1)) == ("z", "x")
    rebuilt.save(Path("again"))
    make(without=["1 locked"]).load(Path("again"))  # as a resumed comparison does
    with pytest.raises(MempiError, match="no source 'typo'"):
        rebuilt.rebuild(["typo"])


def test_feed_forward_only():
    memory, before = (
        make(layers="feed_forward", tolerance=1, epochs=3),
        Guide.from_pretrained("guide").trainable_weights(),
    )
    show(memory, "x", 0, 1)
    changed = {
        name
        for name, weight in memory.weights.guide.trainable_weights().items()
        if not torch.equal(weight, before[name])
    }
    assert changed == {name for name in before if ".mlp." in name}


def test_the_gates_tasks_are_never_trained_on():
    memory = make(hold_out=0.5, every=8, epochs=1, replay=1)
    memory._bank = [replace(Entry("old", "", "y"), task_id="old")]
    show(memory, "x", *range(8))
    held_out = {context.task.id for context in memory._held_out}
    trained = {e.task_id for e in memory.store.entries if e.trajectories[0] in memory.versions[1].episodes}
    assert held_out and trained and not held_out & trained and memory.versions[1].replayed == ["old"]
