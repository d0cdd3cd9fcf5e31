import json
from dataclasses import asdict
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import config, read_jsonl, shake, tiny_guide

from mempi import Guide, MempiError
from mempi.bank.bank import load_bank
from mempi.runtime.run_folder import record_run
from mempi_envs.text.errands import Errands, ErrandsEnv
from mempi_train import launching, pipeline, run_artifacts
from mempi_train.stages import distill, hint_writing


def smoke(*overrides, folder="run"):
    few = "memories=[none,retrieval,distilled,mempi]"
    launching.run_training(config("experiment=smoke", f"output_dir={folder}", few, *overrides))
    return Path(folder)


def compared(run):
    return [row["memory"] for row in json.loads((run / "results.json").read_text())["results"]]


def forbid(monkeypatch, *targets):
    for owner, name in targets:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran"))


def test_a_run_leaves_everything_in_its_folder():
    run = smoke()
    assert {path.name for path in run.iterdir()} - {".lock", ".mempi.json"} == {
        *(
            "config.yaml",
            "versions.json",
            "sources.json",
            "trajectories.jsonl",
            "bank.jsonl",
            "hindsight.jsonl",
            "distilled",
            "checkpoints",
        ),
        *("metrics.jsonl", "guide", "episodes.jsonl", "results.json", "memories", "episodes"),
        *("report.html", "table.md", "table.csv", "table.tex", "timing.json"),
    }
    bank = load_bank(run / "bank.jsonl")
    assert {entry.task_id for entry in bank} <= set(Errands().task_ids("train"))
    assert {each for entry in bank for each in entry.trajectories} <= {
        r["id"] for r in read_jsonl(run / "trajectories.jsonl")
    }
    step = next(row for row in read_jsonl(run / "metrics.jsonl") if row["stage"] == "reinforce")
    logged = {"success_abstain", "success_speak", "delta", "speak_rate", "hint_tokens", "content_loss", "grad_norm"}
    assert all(step[name] is not None for name in logged) and step["samples"]
    assert not list(run.glob("guide/trainer.*"))


def test_training_never_opens_a_test_task(monkeypatch):
    opened, reset = set(), ErrandsEnv.begin
    monkeypatch.setattr(ErrandsEnv, "begin", lambda self, task_id: opened.add(task_id) or reset(self, task_id))
    smoke("memories=[]")
    assert opened and not opened & set(Errands().task_ids("test"))


def test_finished_stages_are_not_done_again(monkeypatch):
    smoke()
    forbid(monkeypatch, (hint_writing, "build_bank"), (distill, "bank_loop"))
    assert compared(smoke("algo=ppo", folder="other"))
    forbid(monkeypatch, (run_artifacts, "reinforce"))
    assert compared(smoke("memories=[mempi]")) == ["mempi"]
    forbid(monkeypatch, (pipeline, "compare"))
    smoke("memories=[mempi]")


def test_the_default_folder_follows_the_config():
    for seed in (1, 2, 1):
        smoke(f"seed={seed}", "algo.steps=0", "memories=[]", folder="null")
    assert [len(list(Path("outputs").glob(name))) for name in ("errands-*", "stages/distilled-*")] == [2, 2]


def test_a_folder_is_not_shared_or_reused_with_other_settings():
    before = (smoke() / "results.json").read_text()
    with pytest.raises(MempiError, match=r"other settings \(algo.clip\)"):
        smoke("algo.clip=0.3")
    with FileLock("run/.lock"), pytest.raises(MempiError, match="another run"):
        smoke()
    assert Path("run/results.json").read_text() == before


def test_a_run_that_made_nothing_can_be_corrected():
    record_run(Path("run"), asdict(config("seed=7")))
    assert (smoke("stop_after=bank") / "bank.jsonl").exists()


def test_starting_from_a_checkpoint(monkeypatch):
    mine = shake(tiny_guide())
    mine.save_pretrained("mine")
    forbid(monkeypatch, (run_artifacts.Collection, "make_stage"), (run_artifacts, "distill"))
    smoke("guide.checkpoint=mine", "memories=[distilled,mempi]")
    assert Guide.from_pretrained("run/distilled").advise("a") == mine.advise("a")
    assert Guide.from_pretrained("run/guide").prompt == mine.prompt


def test_starting_from_a_bank(monkeypatch):
    forbid(monkeypatch, (run_artifacts.Collection, "make_stage"))
    Path("mine.csv").write_text("Task;Hint\nFetch it.;Look up.\n")
    smoke("bank=mine.csv")
    assert {row["hint"] for row in read_jsonl("run/episodes.jsonl") if row["memory"] == "retrieval"} == {"Look up."}
    Path("mine.csv").write_text("Task;Hint\nFetch it.;Look down.\n")
    with pytest.raises(MempiError, match="has changed"):
        smoke("bank=mine.csv")


@pytest.mark.parametrize(
    ("overrides", "has_stage_one", "imitates"),
    [
        ("distill.enabled=false algo.imitation_weight=0", False, False),
        ("distill.enabled=false algo.imitation_weight=1", False, False),
        ("distill.enabled=false algo.imitation_weight=1 algo.on_policy=true", False, True),
        ("algo.advantage.gate=false algo.reward.length_weight=0 algo.imitation_weight=0", True, False),
        ("guide.lora.enabled=false algo.on_policy=true algo.passes=2 algo.imitation_weight=0", True, False),
        ("hinter=llm hinter.model.name=tiny agent.mode=write algo.imitation_weight=0", True, False),
    ],
)
def test_ablations_and_variants_run(overrides, has_stage_one, imitates):
    run = smoke(*overrides.split())
    metrics = read_jsonl(run / "metrics.jsonl")
    assert any(row["stage"] == "distill" for row in metrics) == ("distilled" in compared(run)) == has_stage_one
    assert any("imitation_loss" in row for row in metrics) == imitates


@pytest.mark.variant
def test_every_stage_runs_on_alfworld(alfworld_data):
    small = (
        "max_tasks={train:2,validation:1,test:1}",
        "algo.group_size=2",
        "algo.steps=1",
        "memories=[none,mempi]",
        "env.workers=1",
    )
    run = smoke("env=alfworld", f"env.data_dir={alfworld_data / 'alfworld_move'}", *small)
    assert compared(run) == ["none", "mempi"]
    assert ", then " in load_bank(run / "bank.jsonl")[0].hint


def test_a_collection_of_nothing_but_faults_names_them(monkeypatch):
    monkeypatch.setattr(ErrandsEnv, "step", lambda *_: 1 / 0)
    with pytest.raises(MempiError, match=r"episodes were faults; the last: .*ZeroDivisionError"):
        smoke("env.workers=0")
