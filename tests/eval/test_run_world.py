"""`mempi-eval run=…` takes from the run whatever the user leaves open, or stops and asks."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import DOORS, config, read_jsonl

from mempi import MempiError
from mempi.runtime.run_folder import record_run
from mempi_eval import evaluate
from mempi_eval.run_world import in_runs_world, world_notes
from mempi_train import train

QUICK = ["guide=tiny", "guide.lora.rank=1", "distill.epochs=1", "algo.steps=0", "memories=[]", "collect.tries=1"]
COMMAND = ["env=command", "env.command=./agent.sh", "env.tasks=tasks.jsonl"]
GOALS = [{"id": str(number), "goal": f"Open door {number}."} for number in range(8)]
TASKS = {"train": GOALS[:4], "validation": GOALS[4:6], "test": GOALS[6:]}


def stored_run(*overrides, holds=("bank.jsonl", "distilled", "guide")):
    record_run(Path("out"), asdict(config(*overrides)))
    for name in holds:
        Path("out", name).touch()


def adopted(*overrides):
    return in_runs_world(config("run=out", *overrides, name="eval"))


def notes(folder):
    return " ".join(json.loads(Path(folder, "results.json").read_text())["notes"])


def door(task, hint):
    messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": "knock"}]
    return {"score": float(task.id != "3"), "messages": messages}


def test_the_seed_the_tokenizer_and_the_memories_are_the_runs():
    stored_run("seed=2", "guide=tiny", "memories=[none,memrl,mempi]", "compare.attempts=3", "agent=erring_planner")
    taken = adopted()
    assert (taken.seed, taken.agent["seed"], taken.tokenizer, taken.compare.attempts) == (2, 2, "tiny", 3)
    assert taken.memories == ["none", "memrl", "mempi"]
    chosen = adopted("seed=0", "tokenizer=mine", "memories=[none]", "compare.attempts=5")
    assert (chosen.seed, chosen.tokenizer, chosen.memories, chosen.compare.attempts) == (0, "mine", ["none"], 5)


def test_a_run_that_compared_nothing_gets_the_default_memories_that_it_can_supply():
    stored_run("memories=[]", holds=("bank.jsonl", "distilled"))
    assert adopted().memories == ["none", "retrieval", "distilled"]


def test_memory_options_are_the_runs_but_for_those_that_follow_the_users():
    stored_run("experiment=smoke", "memory.retrieval.k=3", "guide.device=cuda")
    memory = adopted().memory
    assert (memory["retrieval"]["k"], memory["retrieval"]["embedding_model"]) == (3, "tiny")
    assert (memory["paramagent"]["module"]["epochs"], memory["mempi"]["device"]) == (1, "auto")
    default_embedding = config(name="eval").memory_models.embedding
    memory = adopted("memory.parammem.epochs=6", f"memory_models.embedding={default_embedding}").memory
    assert (memory["retrieval"]["k"], memory["retrieval"]["embedding_model"]) == (3, default_embedding)
    assert (memory["paramagent"]["module"]["epochs"], memory["parammem"]["max_tokens"]) == (6, 8)


def test_the_runs_llm_and_own_memory_are_taken():
    stored_run("llm=local", "llm.name=tiny", "+memory.mine._target_=helpers.Parrot", "memories=[mine,reflexion]")
    taken = adopted()
    assert (taken.llm["name"], taken.memories) == ("tiny", ["mine", "reflexion"])


def test_an_experiment_keeps_what_it_sets_and_takes_the_rest():
    stored_run("seed=1", "env.size=5", "agent=tiny", "compare.attempts=4")
    taken = adopted("experiment=errands_baselines")
    assert (taken.seed, taken.env["size"], taken.agent["model"], taken.compare.attempts) == (1, 5, "tiny", 3)
    assert "paramagent" in taken.memories and not world_notes(taken)


def test_a_single_option_applies_to_the_runs_own_agent_and_environment():
    stored_run("env=miniwob", "agent.model=tiny", "agent.mode=write")
    taken = adopted("agent.cache=mine.db", "env.workers=1")
    assert [taken.agent[name] for name in ("model", "mode", "cache")] == ["tiny", "write", "mine.db"]
    assert "miniwob" in taken.env["_target_"] and taken.env["workers"] == 1 and not world_notes(taken)
    taken = adopted("agent.history_steps=1")
    assert taken.agent["model"] == "tiny" and "(agent.history_steps)" in world_notes(taken)[0]
    assert adopted("agent=local").agent["mode"] == "rank"
    with pytest.raises(MempiError, match="has no option size"):
        adopted("env.size=3")


@pytest.mark.parametrize(
    ("overrides", "limits", "is_noted"),
    [
        ([], (7, 3, None), False),
        (["split=validation"], (7, None, None), False),
        (["max_tasks.test=5"], (7, 3, 5), False),
        (["max_tasks.train=null"], (None, 3, None), True),
        (["max_tasks={train:9}"], (9, 3, None), True),
    ],
)
def test_baselines_are_fitted_on_the_tasks_that_the_run_had(overrides, limits, is_noted):
    stored_run("max_tasks={train:7,validation:3,test:2}")
    taken = adopted(*overrides)
    assert tuple(asdict(taken.max_tasks).values()) == limits
    assert bool(world_notes(taken)) == is_noted


def test_a_stored_command_is_asked_for_and_never_started():
    stored_run(*COMMAND, "env.success_score=0.5", "seed=3")
    with pytest.raises(MempiError, match=r"env\.command starts a program.*env=command env\.command="):
        adopted()
    taken = adopted(*COMMAND)
    assert (taken.env["success_score"], taken.seed) == (0.5, 3) and not world_notes(taken)


def test_a_librarys_class_is_not_built_and_no_default_plays_in_its_place():
    stored_run("env=custom", "env._target_=os.mkdir", "+env.path=made")
    with pytest.raises(MempiError, match=r"env\._target_ names code"):
        evaluate(overrides=["run=out"])
    assert not Path("made").exists()


def test_a_run_folder_cannot_say_where_a_key_goes(monkeypatch, endpoint):
    stored_run(*endpoint.options, "env.size=5", "rollout.max_steps=2")
    taken = adopted()
    assert (taken.agent["base_url"], taken.env["size"], taken.rollout.max_steps) == (endpoint.url, 5, 2)
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    with pytest.raises(MempiError, match=r"agent\.base_url says where your key is sent"):
        adopted()
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    assert not world_notes(adopted())


def test_a_run_is_played_in_its_own_world_or_the_table_says_otherwise():
    Path("bank.csv").write_text("task,hint\nlocked,x\n")
    train(output_dir="out", overrides=[*DOORS, *QUICK, "bank=bank.csv"])
    assert set(evaluate(output_dir="same", overrides=["run=out"]).results) > {"none", "distilled", "mempi"}
    assert {row["task"]["id"] for row in read_jsonl("same/episodes.jsonl")} == {"9 locked", "9 open"}
    assert "other settings" not in notes("same")
    other_world = ["env=errands", "agent=idle", "max_tasks.test=2", "memories=[none]"]
    evaluate(output_dir="other", overrides=["run=out", *other_world])
    assert "other settings" in notes("other")


@pytest.fixture(scope="module")
def trained_on_doors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doors") / "out"
    train(door, TASKS, output_dir=folder, overrides=[*QUICK, "max_tasks.train=4", "env.success_score=0.5"])
    return folder


def test_a_functions_run_is_noted_only_if_the_function_is_another(trained_on_doors):
    options = [f"run={trained_on_doors}", "memories=[none]"]
    evaluate(door, TASKS, output_dir="same", overrides=options)
    assert "other settings" not in notes("same")
    evaluate(lambda task, hint: 0.0, TASKS, output_dir="other", overrides=options)
    assert "(env.run)" in notes("other")
    with pytest.raises(MempiError, match=r"Give evaluate\(\) your function"):
        evaluate(output_dir="none", overrides=options)


@pytest.mark.parametrize(
    "leaked",
    [GOALS[0], GOALS[3], {**GOALS[0], "id": "renamed"}],
    ids=["in the bank", "never solved", "under a new id"],
)
def test_after_a_new_split_a_guide_is_not_scored_on_its_training_tasks(trained_on_doors, leaked):
    tasks = {"train": GOALS[1:3], "validation": GOALS[4:6], "test": [*GOALS[6:], leaked]}
    for guide in (f"run={trained_on_doors}", f"memory.mempi.path={trained_on_doors}/guide"):
        with pytest.raises(MempiError, match=f"trained on 1 of these test tasks, such as {leaked['id']}"):
            evaluate(door, tasks, output_dir="again", overrides=[guide, "memories=[none,mempi]"])
    assert not Path("again/episodes.jsonl").exists()


def test_nor_on_those_of_stage_two_or_its_validation_where_there_is_no_bank():
    stage_two = ["distill.enabled=false", "algo.imitation_weight=0", "algo.steps=1", "algo.group_size=2"]
    train(door, {**TASKS, "train": GOALS[:1]}, output_dir="out", overrides=[*QUICK, *stage_two, "algo.search=false"])
    options = ["run=out", "memories=[mempi]"]
    with pytest.raises(MempiError, match="trained on 2 of these test tasks"):
        evaluate(door, {"test": [GOALS[0], GOALS[4], GOALS[6]]}, output_dir="again", overrides=options)
    assert evaluate(door, TASKS, output_dir="again", overrides=[*options, "split=validation"]).results


def test_other_tasks_with_the_same_numbers_are_no_leak(trained_on_doors):
    tasks = {"test": [{"id": "0", "goal": "Shut the gate."}]}
    assert evaluate(door, tasks, output_dir="again", overrides=[f"run={trained_on_doors}", "memories=[mempi]"]).results


def test_evaluations_of_several_runs_merge_as_those_runs_would(trained_on_doors):
    def evaluated_copy(name, before, after, *overrides):
        stored = shutil.copytree(trained_on_doors, Path(f"run-{name}")) / "config.yaml"
        stored.write_text(stored.read_text().replace(before, after))
        evaluate(door, TASKS, output_dir=name, overrides=[f"run=run-{name}", "memories=[none,mempi]", *overrides])

    def merged(folders):
        return evaluate(output_dir="merged", overrides=[f"merge=[{folders}]"]).results

    evaluated_copy("first", "", "")
    evaluated_copy("second", "\nseed: 0", "\nseed: 1")
    assert merged("first,second")["mempi"]["seeds"] == 2
    evaluated_copy("as_seed_0", "\nseed: 0", "\nseed: 1", "seed=0")
    with pytest.raises(MempiError, match="differ in the seed of its run"):
        merged("first,as_seed_0")
    evaluated_copy("longer", "  epochs: 1.0", "  epochs: 2.0")
    assert [row["varied"] for row in merged("first,longer").values()][::2] == [{"distill.epochs": n} for n in (1, 2)]


def test_two_agents_of_one_name_are_not_pooled_as_two_seeds():
    def scoring(settings):
        return lambda task, hint: settings["score"]

    for seed in (0, 1):
        evaluate(scoring({"score": seed}), TASKS, output_dir=f"run{seed}", overrides=[f"seed={seed}", "tokenizer=tiny"])
    rows = evaluate(output_dir="merged", overrides=["merge=[run*]"]).results.values()
    assert [(row["seeds"], row["success"]) for row in rows] == [(1, 0), (1, 1)]
