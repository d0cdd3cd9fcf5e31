import json
from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import Doors, Parrot, config, evaluated, tiny_guide

from mempi import Guidance, MempiError
from mempi.memory.none import NoMemory
from mempi.rollout.gym.loop import gym_scheduler
from mempi.runtime.run_folder import record_run
from mempi_configs.run_names import folder_for
from mempi_envs.text.errands import Errands
from mempi_eval.comparison import compare
from mempi_eval.memories import MemorySet


class Password:
    def advise(self, contexts):
        return [Guidance("x" if "locked" in context.task.goal else None) for context in contexts]


def rows(memories, agent=None, split="test"):
    scheduler = gym_scheduler(Doors(), agent or Parrot(), batch_size=1)
    return compare(scheduler, MemorySet(memories), split, list, "tiny", Path("out"))["results"]


def run(*overrides):
    return evaluated("max_tasks.test=5", *overrides)


def test_the_figures():
    bare, helped = rows({"none": NoMemory(), "password": Password()})
    assert (bare["tasks"], bare["success"], bare["speak_rate"], bare["hint_tokens"]) == (2, 0.5, 0, 0)
    assert (helped["success"], helped["speak_rate"], helped["hint_tokens"], helped["faults"]) == (1, 0.5, 0.5, 0)
    assert helped["by_kind"]["locked"] == dict.fromkeys(
        ["tasks", "success", "first_success", "speak_rate", "hint_tokens"], 1
    )


def test_a_task_that_meets_an_outage_for_one_memory_is_dropped_for_all():
    class Fragile(Parrot):
        def act(self, turns):
            return [ConnectionError()] if turns[0].hint else super().act(turns)

    found = rows({"none": NoMemory(), "password": Password()}, Fragile())
    assert [(row["tasks"], row["success"], row["faults"]) for row in found] == [(1, 1, 0), (1, 1, 1)]


@pytest.mark.parametrize("split", ["test", "all"])
def test_a_memory_cannot_fit_itself_on_test_tasks(split):
    class Cheat(NoMemory):
        def fit(self, bank, play):
            play(self, split)

    with pytest.raises(MempiError, match="train or validation"):
        rows({"cheat": Cheat()})


@pytest.mark.parametrize(("agent", "success"), [("reference", 1), ("idle", 0)])
def test_the_checking_agents(agent, success):
    results = run(f"agent={agent}")
    assert (results["format"], results["env"], results["split"]) == (1, "errands", "test")
    assert [(row["memory"], row["tasks"], row["success"]) for row in results["results"]] == [("none", 5, success)]


def test_a_guide_by_path_and_a_memory_from_outside():
    tiny_guide().save_pretrained("mine")
    outside = "+memory.own._target_=mempi.memory.none.NoMemory"
    results = run("agent=idle", "memories=[mempi,own]", "memory.mempi.path=mine", outside)
    assert [(row["memory"], row["speak_rate"]) for row in results["results"]] == [("mempi", 1), ("own", 0)]


@pytest.mark.parametrize("split", ["validation", "test"])
@pytest.mark.parametrize("by_id", [True, False])
def test_a_bank_with_held_out_tasks_is_refused(split, by_id):
    suite = Errands()
    task_id = suite.task_ids(split)[0]
    entry = {"task": "other words", "task_id": task_id} if by_id else {"task": suite.errands[task_id].goal}
    Path("bank.jsonl").write_text(json.dumps({**entry, "hint": "Go."}))
    with pytest.raises(MempiError, match=f"hints for {split} tasks, such as {task_id}"):
        run("agent=idle", "memories=[retrieval]", "bank=bank.jsonl", "max_tasks.test=null")


def test_scores_on_training_tasks_are_labelled():
    Path("bank.csv").write_text("task,hint\na,b\n")
    notes = run("agent=idle", "memories=[retrieval]", "bank=bank.csv", "split=train")["notes"]
    assert "training tasks" in notes[0]


def test_what_names_a_run():
    def named(*overrides):
        return folder_for(config("env=gym", "env.id=a", *overrides, name="eval"), "run")

    assert named() == named("env.workers=9", "rollout.batch_size=2", "spending.max_cost=1") != named("seed=1")
    assert named("+env.options.retries=1") != named("+env.options.retries=2")
    assert named("+env.options.api_key=old") == named("+env.options.api_key=new")


def test_a_secret_in_the_config_is_not_written():
    record_run(Path("out"), asdict(config("+agent.api_key=swordfish", "+env.options.hf_token=swordfish", name="eval")))
    assert "swordfish" not in Path("out/config.yaml").read_text()


def test_the_baselines_train_the_model_that_the_runs_guide_has():
    stored = Path(__file__).parents[1] / "stored" / "run-1"
    assert config(f"run={stored}", name="eval").memory["parammem"]["model"] == "tiny"
