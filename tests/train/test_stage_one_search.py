import json
from pathlib import Path

import pytest
from helpers import DOORS, read_jsonl

from mempi import MempiError
from mempi.memory.expert_iteration import memory as expert_iteration
from mempi_train import train
from mempi_train.stages import reinforce

OPTIONS = (
    *("experiment=smoke", *DOORS, "bank=hints.jsonl", "algo.steps=1", "guide.prompt.max_hint_tokens=3"),
    *("memories=[distilled,expert_iteration]", "memory.expert_iteration={episodes:8,rounds:1,epochs:1}"),
    "distill={epochs:12,learning_rate:0.01,batch_size:4}",
)


def write_bank():
    kinds = [("x", "password"), ("y", "gossip"), ("y ", "gossip"), (" y", "gossip")]
    rows = [{"task": f"{n} locked", "hint": hint, "hint_kind": kind} for n in range(4) for hint, kind in kinds]
    Path("hints.jsonl").write_text("\n".join(map(json.dumps, rows)))


def train_on_the_password_alone(monkeypatch, *options):
    """Checks that no later training saw the gossip, and returns the lines of the search."""
    write_bank()
    replayed = set()
    trainer = reinforce.RlTrainer
    monkeypatch.setattr(reinforce, "RlTrainer", lambda *a: replayed.update(each.hint for each in a[2]) or trainer(*a))
    taught = set()
    monkeypatch.setattr(expert_iteration, "fine_tune", lambda _, bank, **__: taught.update(each.hint for each in bank))
    rows = train(output_dir="out", overrides=[*OPTIONS, *options]).results
    assert replayed == {"x"}
    assert "x" in taught and not taught & {"y", "y ", " y"}
    assert rows["distilled"]["by_kind"]["locked"]["success"] == 1
    return [line for line in read_jsonl("out/metrics.jsonl") if line["stage"] == "distill_search"]


def test_the_kind_of_hint_and_the_epochs_are_chosen_on_validation_and_stage_two_starts_from_them(monkeypatch):
    tried = train_on_the_password_alone(monkeypatch, "distill.search=true")
    assert [(line["hint_kind"], line["epochs"]) for line in tried] == [
        *((None, 12), ("gossip", 12), ("password", 12), ("password", 6), ("password", 24))
    ]
    assert [line["hint_kind"] for line in tried if line["chosen"]] == ["password"]


@pytest.mark.parametrize(("search", "epochs"), [("false", []), ("true", [12, 6, 24])])
def test_a_given_kind_of_hint_is_the_only_one_trained_on(monkeypatch, search, epochs):
    tried = train_on_the_password_alone(monkeypatch, "distill.hint_kind=password", f"distill.search={search}")
    assert [(line["hint_kind"], line["epochs"]) for line in tried] == [("password", each) for each in epochs]


def test_a_kind_that_the_bank_lacks_is_refused_and_can_be_corrected_in_the_same_folder():
    write_bank()
    options = [*OPTIONS, "stop_after=distill", "distill.epochs=1"]
    with pytest.raises(MempiError, match=r"distill\.hint_kind=plan\. .* one of gossip, password"):
        train(output_dir="out", overrides=[*options, "distill.hint_kind=plan"])
    train(output_dir="out", overrides=[*options, "distill.hint_kind=password"])
    assert Path("out/distilled").is_dir()
