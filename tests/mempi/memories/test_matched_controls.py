"""The two controls that get Stage 2's episodes."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import need_module
from helpers import Doors, Parrot, Scripted, config, tiny_guide

from mempi import Context, Episode, MempiError, RolloutResult, Task
from mempi.errors import SpendingCapError
from mempi.finetuning.sft import fine_tune
from mempi.memory.baseline_base import episode_reward
from mempi.memory.expert_iteration.experience import Experience
from mempi.memory.expert_iteration.memory import ExpertIteration
from mempi.memory.gepa import Gepa
from mempi.memory.guided import GuideMemory
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Entry
from mempi.utils.spending import SpendingMeter
from mempi_eval import evaluate
from mempi_eval.memories import build_memories

STORED = Path(__file__).parents[2] / "stored"
TASKS = {
    split: [Task(f"{split}{number}", f"{number} locked") for number in numbers]
    for split, numbers in {"train": range(6), "validation": (6, 7), "test": (8, 9)}.items()
}


@pytest.fixture(scope="module")
def mistaken(tmp_path_factory):
    """A Stage 1 guide that mostly says y, where x is right."""
    guide = tiny_guide(max_hint_tokens=2)
    bank = [Entry(f"{number} locked", "", hint) for number in range(10) for hint in "yyx"]
    fine_tune(guide, bank, epochs=20, learning_rate=1e-2, batch_size=10, seed=0)
    guide.save_pretrained(folder := tmp_path_factory.mktemp("stage1") / "guide")
    return folder


def compared(memory, *overrides, folder="out"):
    """The row of the memory, for an agent with its own loop, and the tasks that it played in order."""
    played = []

    def run(task, hint):
        played.append(task.id)
        return RolloutResult(float(hint == "x"), feedback="The password is x.", tokens=7)

    options = ["tokenizer=tiny", "memories=[control]", *overrides]
    return evaluate(run, TASKS, output_dir=folder, memories={"control": memory}, overrides=options).results, played


def expert(guide, **options):
    return ExpertIteration(GuideMemory(str(guide), always_speak=True), **{"episodes": 60, "rounds": 2, **options})


def test_expert_iteration_learns_what_won_with_exactly_its_episodes(mistaken):
    rows, played = compared(expert(mistaken, learning_rate=[1e-6, 1e-2], epochs=6))
    row = rows["control"]
    assert row["success"] == 1 and row["search"][0] == {"round": 0, "success": 0} and row["caveat"] is None
    assert row["search"][1:3] == [
        {"round": 1, "learning_rate": 1e-6, "success": 0},
        {"round": 1, "learning_rate": 1e-2, "success": 1},
    ]
    assert (row["fit_episodes"], row["fit_tokens"], len(played)) == (60, 420, 62)
    assert not any(task.startswith("test") for task in played[:60])

    rows, played = compared(expert(mistaken), "compare.fitted=out", folder="again")
    assert (rows["control"]["success"], rows["control"]["total_fit_episodes"], len(played)) == (1, 60, 2)
    assert rows["control"]["settings"] == row["settings"]


def test_expert_iteration_keeps_its_first_guide_when_training_harms(mistaken):
    def run(task, hint):
        return float(hint == ("x" if task.id.startswith("train") else "y"))

    memories = {"control": expert(mistaken, learning_rate=1e-2, epochs=6, rounds=1)}
    row = evaluate(run, TASKS, output_dir="out", memories=memories, overrides=["tokenizer=tiny"]).results["control"]
    assert row["settings"] == {"round": 0} and row["success"] == 1 and "the guide that it started from" in row["caveat"]


@pytest.mark.parametrize("episodes", [8, 9, 23])
def test_a_small_budget_is_kept_even_if_nothing_wins(mistaken, episodes):
    class Deaf(Parrot):
        def act(self, turns):
            return ["what?"] * len(turns)

    play = TrainingRollouts(gym_scheduler(Doors(), Deaf()))
    expert(mistaken, episodes=episodes, rounds=5).fit([], play)
    assert play.episodes == episodes


def test_what_expert_iteration_plays_and_learns_from():
    tasks = {name: Context(Task(name, name), "") for name in ("graded", "hopeless", "easy")}
    experience = Experience(list(tasks.values()), seed=0)
    scores = {"graded": {"a": 0.2, "b": 0.4}, "hopeless": {"a": 0, "b": 0}, "easy": {"rare": 1, "the usual": 1}}
    sampled = [(tasks[name], hint) for name in scores for hint in scores[name]] + [(tasks["easy"], "the usual")]
    pairs = experience.worth_playing(sampled)
    assert pairs == sampled[:-1]
    found = [(context.task, scores[context.task.id][hint]) for context, hint in pairs]
    experience.add(pairs, [Episode(task, "", (), "success" if s == 1 else "failure", s) for task, s in found])
    assert {entry.task: entry.hint for entry in experience.winners(1)} == {"graded": "b", "easy": "the usual"}
    assert sum(experience.draw(1) == [tasks["easy"]] for _ in range(200)) < 20


def test_on_any_scale_a_success_outranks_a_failure():
    task = Task("t", "t")
    failures = [episode_reward(Episode(task, "", (), "failure", score)) for score in (-50, -1, 0, 0.5, 40, 90)]
    assert failures == sorted(set(failures)) and failures[-1] < episode_reward(Episode(task, "", (), "success", -3))


@pytest.fixture
def reflector():
    """It finds the password in the feedback."""
    need_module("gepa")
    return Scripted(lambda prompt: "Try this:\n```\nx\n```" if "The password is x." in prompt else "")


def test_gepa_evolves_one_instruction_within_its_episodes(reflector, capsys):
    rows, played = compared(Gepa(reflector, episodes=30))
    row = rows["control"]
    assert (row["success"], row["settings"]) == (1, {"instruction": "x"})
    assert [(each["instruction"], each["success"]) for each in row["search"]] == [("", 0), ("x", 1)]
    assert 30 - 8 < row["fit_episodes"] == len(played) - 2 <= 30
    assert not any(task.startswith("test") for task in played[:-2])
    assert "locked" in reflector.prompts[0] and not any(f"{n} locked" in "".join(reflector.prompts) for n in "6789")
    assert "Iteration" not in capsys.readouterr().out

    rows, played = compared(Gepa(reflector, episodes=30), "compare.fitted=out", folder="again")
    assert rows["control"]["success"] == 1 and len(played) == 2


def test_gepa_reads_the_bank_and_says_when_it_found_nothing(reflector):
    reflector.answer = lambda _: "..."
    memory = Gepa(reflector, episodes=40, from_bank=True)
    memory.fit([Entry("0 locked", "", "Knock twice.", "0 locked")], TrainingRollouts(gym_scheduler(Doors(), Parrot())))
    assert any("Knock twice." in prompt for prompt in reflector.prompts)
    assert "found no instruction" in memory.caveat and memory.tally.unusable == len(reflector.prompts)


def test_a_spending_cap_in_a_reflection_stops_gepa(reflector):
    reflector.answer = lambda _: SpendingMeter(max_tokens=0).permit()
    play = TrainingRollouts(gym_scheduler(Doors(), Parrot()))
    with pytest.raises(SpendingCapError):
        Gepa(reflector, episodes=400).fit([], play)
    assert len(reflector.prompts) == 1 and play.episodes < 20


@pytest.mark.parametrize(("counted", "budget"), [(None, 2 * 2 * 3 + 2 * 2 * 2), (6, 4 * 6)])
def test_the_budget_is_stage_twos(counted, budget):
    run = Path(shutil.copytree(STORED / "run-1", "run"))
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    lines = [{**each, "episodes": counted} if counted and each["stage"] != "distill" else each for each in lines]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    sizes = "max_tasks.train=4", "max_tasks.validation=2", "max_tasks.test=1", "rollout.max_steps=1"
    options = ["run=run", "agent=tiny", "tokenizer=tiny", "memories=[mempi,expert_iteration]", *sizes]
    rows = evaluate(output_dir="out", overrides=[*options, "memory.expert_iteration.epochs=1"]).results
    assert rows["expert_iteration"]["fit_episodes"] == budget
    assert rows["expert_iteration"]["total_fit_episodes"] == rows["mempi"]["total_fit_episodes"]


def test_a_control_that_has_no_budget_is_refused_before_training():
    def built(*overrides):
        rollout = gym_scheduler(Doors(), Parrot()).rollout
        return build_memories(config(*overrides), ["expert_iteration"], Path("run"), rollout, SpendingMeter())

    with pytest.raises(MempiError, match=r"memory\.expert_iteration: .*no Stage 2 here.*episodes"):
        built("algo.steps=0")
    with pytest.raises(MempiError, match="the run has none"):
        built("distill.enabled=false")
    assert "Left out memory.expert_iteration" in built("algo.steps=0", "memories=[all]").notes[0]
    assert built("algo.steps=0", "memory.expert_iteration.episodes=50").memories
