"""One memory's trouble, or one long task, costs a comparison nothing else."""

import json
from collections import Counter
from pathlib import Path

import pytest
from endpoints import refused
from helpers import DOORS, Doors, Parrot, config, evaluated, read_jsonl, tiny_guide

from mempi import BaseMemory, Guidance, MempiError, RolloutResult, Task
from mempi.errors import SpendingCapError
from mempi.memory.consolidating import Consolidating
from mempi.memory.guided import GuideMemory
from mempi.memory.parammem.module import ParamMem
from mempi.memory.peam.memory import Peam
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Entry, Episode, Step
from mempi_envs.base import SplitSuite
from mempi_eval import evaluate
from mempi_train.launching import run_training

LONG = "far too long " * 20 + "locked"


class Fragile(BaseMemory):
    """Plays the training tasks, gives one hint, and raises `error` where the file `broken` says."""

    needs_bank = False
    error = RuntimeError("out of\nmemory")

    def __init__(self, hint="x"):
        self.hint = hint

    def fit(self, bank, play):
        play.hinted([(context, self.hint) for context in play.contexts("train")])
        self._check("fit")

    def advise(self, contexts):
        self._check("advise")
        return [Guidance(self.hint) for _ in contexts]

    def _check(self, place):
        if Path("broken").exists() and Path("broken").read_text() == f"{self.hint} {place}":
            raise self.error


class Acting(BaseMemory):
    def advise(self, contexts):
        return [Guidance() for _ in contexts]

    def wrap(self, agent):
        return self

    def act(self, turns):
        raise RuntimeError("no weights")


@pytest.fixture(autouse=True)
def played(monkeypatch):
    """How often the agent has had each task with each hint."""
    for memory in (Fragile, Acting):
        monkeypatch.setattr(f"helpers.{memory.__name__}", memory, raising=False)
    counts, act = Counter(), Parrot.act

    def counting(self, turns):
        counts.update((turn.task.id, turn.hint) for turn in turns)
        return act(self, turns)

    monkeypatch.setattr(Parrot, "act", counting)
    return counts


THREE = (
    *DOORS,
    "memories=[none,bad,good]",
    "+memory.bad={_target_:helpers.Fragile,hint:y}",
    "+memory.good={_target_:helpers.Fragile}",
)


def names(results):
    return [row["memory"] for row in results["results"]]


@pytest.mark.parametrize("place", ["fit", "advise"])
def test_a_failed_memory_is_left_out_and_then_played_alone(place, played, capsys):
    Path("broken").write_text(f"y {place}")
    results = evaluated(*THREE)
    assert names(results) == ["none", "good"] and list(results["failed"]) == ["bad"]
    assert (
        results["failed"]["bad"].startswith("RuntimeError: out of") and "test_failures.py" in results["failed"]["bad"]
    )
    for text in (capsys.readouterr().out, Path("out/report.html").read_text(), " ".join(results["notes"])):
        assert "bad failed, and is left out: RuntimeError" in text

    Path("broken").unlink()
    results = evaluated(*THREE)
    assert names(results) == ["none", "bad", "good"] and "failed" not in results
    assert set(played.values()) == {1} and not Path("out/.unfinished").exists()


def test_correcting_the_failed_memorys_options_plays_no_other_again(played):
    Path("broken").write_text("y fit")
    evaluated(*THREE)
    assert names(evaluated(*THREE, "memory.bad.hint=z", "llm=local", "llm.name=tiny")) == ["none", "bad", "good"]
    assert set(played.values()) == {1}


def test_a_passed_memory_that_has_changed_is_not_given_its_old_row():
    class Listed(BaseMemory):
        def advise(self, contexts):
            return [Guidance(self.hints[each.task.id]) for each in contexts]

    asked, memory = [], Listed()

    def run(task, hint):
        asked.append((task.id, hint))
        return hint == "x"

    tasks = {"train": ["a"], "validation": ["b"], "test": [Task("c", "c"), Task("d", "d")]}
    options = {"output_dir": "out", "overrides": ["tokenizer=tiny", "memories=[listed,bad]"]}
    Path("broken").write_text("y fit")
    for hints, success in [({"c": "x", "d": "z"}, 0.5), ({"c": "x", "d": "x"}, 1)]:
        memory.hints = hints
        found = evaluate(run, tasks, memories={"listed": memory, "bad": Fragile("y")}, **options)
        assert found.results["listed"]["success"] == success and list(found.failed) == ["bad"]
    assert len(asked) == len(set(asked)) == 4


def test_a_memory_that_breaks_as_it_acts_is_no_fault_of_the_agent():
    results = evaluated(*DOORS, "memories=[actor,none]", "+memory.actor._target_=helpers.Acting")
    assert names(results) == ["none"] and "no weights" in results["failed"]["actor"]


def test_when_all_fail_each_cause_is_named():
    Path("broken").write_text("x fit")
    with pytest.raises(MempiError, match=r"(?s)every memory failed.*bad: RuntimeError.*good: RuntimeError"):
        evaluated(*THREE, "memories=[bad,good]", "memory.bad.hint=x")


def test_ctrl_c_stops_the_run_and_a_cap_leaves_a_table_of_what_was_paid_for(monkeypatch):
    monkeypatch.setattr(Fragile, "error", KeyboardInterrupt())
    Path("broken").write_text("y fit")
    with pytest.raises(KeyboardInterrupt):
        evaluated(*THREE)
    assert not Path("out/results.json").exists()
    monkeypatch.setattr(Fragile, "error", SpendingCapError("at the cap"))
    results = evaluated(*THREE)
    assert list(results["failed"].values()) == ["at the cap"] and len(results["results"]) == 2


def test_too_many_faults_of_the_agent_stop_the_run(monkeypatch):
    monkeypatch.setattr(
        Parrot, "act", lambda _, turns: [ConnectionError("down") if turn.hint else "" for turn in turns]
    )
    with pytest.raises(MempiError, match="too many faults"):
        evaluated(*THREE)
    assert not Path("out/results.json").exists()


@pytest.mark.parametrize(("status", "stops"), [(401, True), (503, False)])
def test_a_bad_key_stops_the_run_and_an_outage_of_a_memorys_model_does_not(endpoint, status, stops):
    answer = endpoint.answer
    endpoint.answer = lambda body: refused(status) if "locked" in json.dumps(body) else answer(body)
    llm = "llm=openai", "llm.model=m", f"llm.base_url={endpoint.url}", "llm.retries=0"
    options = *DOORS, *llm, "memories=[none,reflexion]", "compare.attempts=2"
    if stops:
        with pytest.raises(MempiError, match="check the key"):
            evaluated(*options)
        assert not Path("out/results.json").exists()
    else:
        assert "HTTP 503" in evaluated(*options)["failed"]["reflexion"]


def test_a_bank_that_cannot_be_made_after_training_costs_only_its_memories():
    options = "guide=tiny", "distill.enabled=false", "algo.steps=0", "collect.tries=1", "max_tasks.train=1"
    run_training(config(*DOORS, *options, "memories=[none,retrieval]", "output_dir=run"))
    results = json.loads(Path("run/results.json").read_text())
    assert names(results) == ["none"] and "gave no hints" in results["failed"]["retrieval"]


def test_a_long_task_gets_no_hint_and_is_counted():
    tiny_guide(max_prompt_tokens=40).save_pretrained("guide")
    goals = ["a", "b", LONG, "c", "d"]
    tasks = {"train": ["e"], "validation": ["f"], "test": [Task(str(n), goal) for n, goal in enumerate(goals)]}
    options = ["memories=[none,distilled]", "memory.distilled.path=guide", "tokenizer=tiny"]
    rows = evaluate(lambda task, hint: RolloutResult(1.0), tasks, output_dir="out", overrides=options).results
    assert (rows["distilled"]["tasks"], rows["distilled"]["long_tasks"], rows["none"]["long_tasks"]) == (5, 1, 0)
    hints = [line["hint"] for line in read_jsonl("out/episodes.jsonl") if line["memory"] == "distilled"]
    assert list(map(bool, hints)) == [True, True, False, True, True]
    assert "played without its help: 1 for distilled" in Path("out/report.html").read_text()


class LongDoors(Doors):
    """Each split has a task that no small prompt can hold."""

    def __init__(self):
        splits = ("train", "validation", "test")
        SplitSuite.__init__(self, {split: [f"{n} locked", f"{n} locked {LONG}"] for n, split in enumerate(splits)})


def test_a_long_row_stops_no_fitting():
    Path("bank.csv").write_text(f"task,hint\n0 locked,x\n0 locked {LONG},x\n")
    small = {"model": "tiny", "max_prompt_tokens": 60, "epochs": 1, "embedding_model": "tiny", "max_tokens": 4}
    memories = {
        "module": ParamMem(llm=object(), diversity_tasks=2, **small),
        "fast": Peam(rank=1, min_confidence=0.0, **small),
    }
    options = ["bank=bank.csv", "tokenizer=tiny", "memories=[module,fast]"]
    rows = evaluate(env=LongDoors(), agent=Parrot(), memories=memories, output_dir="out", overrides=options).results
    assert [(row["tasks"], row["long_examples"], row["long_tasks"]) for row in rows.values()] == [(2, 1, 1)] * 2
    assert "left out of its training: 1 for module, 1 for fast" in Path("out/report.html").read_text()


def test_nor_a_consolidation():
    tiny_guide(max_prompt_tokens=60).save_pretrained("guide")
    memory = Consolidating(GuideMemory("guide"), every=1, replay=1, epochs=1, hold_out=0, embedding_model="tiny")
    memory.fit([Entry(LONG, "", "x")], TrainingRollouts(gym_scheduler(Doors(), Parrot())))
    memory.observe(Episode(Task("0 locked", "0 locked"), "", (Step("x", "It opens.", 1.0),), "success", 1.0))
    assert len(memory.versions) == 2 and memory.tally.long_examples == 1
