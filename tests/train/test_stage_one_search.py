import json
from pathlib import Path

from helpers import DOORS, read_jsonl

from mempi.memory.expert_iteration import memory as expert_iteration
from mempi_train import train
from mempi_train.stages import reinforce


def test_the_kind_of_hint_and_the_epochs_are_chosen_on_validation_and_stage_two_starts_from_them(monkeypatch):
    kinds = [("x", "password"), ("y", "gossip"), ("y ", "gossip"), (" y", "gossip")]
    rows = [{"task": f"{n} locked", "hint": hint, "hint_kind": kind} for n in range(4) for hint, kind in kinds]
    Path("hints.jsonl").write_text("\n".join(map(json.dumps, rows)))
    replayed = set()
    trainer = reinforce.RlTrainer
    monkeypatch.setattr(reinforce, "RlTrainer", lambda *a: replayed.update(each.hint for each in a[2]) or trainer(*a))
    taught = set()
    monkeypatch.setattr(expert_iteration, "fine_tune", lambda _, bank, **__: taught.update(each.hint for each in bank))
    options = ["experiment=smoke", *DOORS, "bank=hints.jsonl", "algo.steps=1"]
    options += ["memories=[distilled,expert_iteration]", "memory.expert_iteration={episodes:8,rounds:1,epochs:1}"]
    options += ["distill={search:true,epochs:12,learning_rate:0.01,batch_size:4}", "guide.prompt.max_hint_tokens=3"]
    rows = train(output_dir="out", overrides=options).results
    tried = [line for line in read_jsonl("out/metrics.jsonl") if line["stage"] == "distill_search"]
    assert [(line["hint_kind"], line["epochs"]) for line in tried] == [
        *((None, 12), ("gossip", 12), ("password", 12), ("password", 6), ("password", 24))
    ]
    assert [line["hint_kind"] for line in tried if line["chosen"]] == ["password"] and replayed == {"x"}
    assert "x" in taught and not taught & {"y", "y ", " y"}
    assert rows["distilled"]["by_kind"]["locked"]["success"] == 1
