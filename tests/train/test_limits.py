"""Hints and tasks that are too long for the guide, and numbers that are not finite."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import DOORS, read_jsonl, tiny_guide
from safetensors.torch import load_file, save_file

from mempi import MempiError
from mempi_configs.schema import ExportConfig
from mempi_train import train
from mempi_train.commands.export import export
from mempi_train.stages import distill

SMALL = ["experiment=smoke", "guide.lora.rank=1", "distill.epochs=1"]
LONG_HINT = "Ask for the booking number, and only then cancel the flight."


def taught(monkeypatch, *overrides):
    def watched(engine, bank, **options):
        hints.extend(entry.hint for entry in bank)
        return loop(engine, bank, **options)

    rows = [("a", "Short."), ("b", LONG_HINT), ("c" * 2000, "Lost."), ("d", "z" * 600)]
    Path("hints.jsonl").write_text("\n".join(json.dumps({"task": task, "hint": hint}) for task, hint in rows))
    hints = []
    loop = distill.bank_loop
    monkeypatch.setattr(distill, "bank_loop", watched)
    trained = train(output_dir="out", overrides=[*SMALL, "bank=hints.jsonl", "stop_after=distill", *overrides])
    return hints, trained.guide.prompt.max_hint_tokens


def test_the_hint_limit_is_fitted_to_the_bank_and_what_is_left_out_is_named(monkeypatch, caplog):
    assert taught(monkeypatch) == (["Short.", LONG_HINT], len(LONG_HINT))
    assert "(bank.jsonl, line 4)" in caplog.text and "(bank.jsonl, line 3, such as 'ccc" in caplog.text


def test_a_limit_that_the_user_set_is_kept_and_can_be_corrected_in_place(monkeypatch, caplog):
    with pytest.raises(MempiError, match=r"no hint in the bank fits.*max_hint_tokens=600"):
        taught(monkeypatch, "guide.prompt.max_hint_tokens=4")
    assert taught(monkeypatch, "guide.prompt.max_hint_tokens=32") == (["Short."], 32)
    assert "line 2, 4" in caplog.text


def test_a_cut_hint_has_no_end_token():
    guide = tiny_guide()
    ends = [guide.tokenizer.eos_token_id in guide.prompt.encode_hint(guide.tokenizer, "x" * n) for n in (6, 7)]
    assert ends == [True, False]


def test_one_long_task_in_each_split_is_named_early_and_stops_nothing(caplog):
    def run(task, hint):
        warned.append("1 of 3 test tasks" in caplog.text)
        return {"score": 1, "messages": [{"role": "assistant", "content": "x"}]}

    warned = []
    tasks = {split: [f"{split} 1", f"{split} 2", split * 1000] for split in ("train", "validation", "test")}
    options = [*SMALL, "memories=[none,mempi_forced]", "max_tasks.validation=null", "algo.tasks_per_step=3"]
    rows = train(run, tasks, output_dir="out", overrides=options).results
    assert all(warned) and rows["none"]["tasks"] == rows["mempi_forced"]["tasks"] == 3
    assert rows["mempi_forced"]["speak_rate"] <= 2 / 3


@pytest.mark.parametrize("value", [math.nan, math.inf, None])
def test_a_reward_that_is_not_finite_is_a_fault(value):
    def sometimes(episode, length_share):
        return value if episode.task.id == "8 open" else float(episode.success)

    options = [*SMALL, *DOORS, "memories=[]", "distill.enabled=false", "algo.imitation_weight=0"]
    guide = train(output_dir="some", overrides=options, reward=sometimes).guide
    assert guide.head.weight.isfinite().all() and read_jsonl("some/metrics.jsonl")[1]["faults"] == 2
    with pytest.raises(MempiError, match="fault"):
        train(output_dir="all", overrides=options, reward=lambda *_: value)
    assert not Path("all/guide").exists()


def test_a_guide_with_a_weight_that_is_not_finite_is_neither_saved_nor_exported():
    guide = tiny_guide()
    guide.save_pretrained("sound")
    for weight in (guide.head.weight, next(iter(guide.trainable_weights().values()))):
        with torch.no_grad():
            weight.view(-1)[0] = math.inf
            with pytest.raises(MempiError, match="not finite"):
                guide.save_pretrained("broken")
            weight.view(-1)[0] = 0
    head = "sound/decision_head.safetensors"
    save_file({**load_file(head), "bias": torch.tensor(math.nan)}, head)
    with pytest.raises(MempiError, match="bias is not finite"):
        export(ExportConfig(checkpoint="sound", output_dir="broken"))
    with pytest.raises(MempiError, match="bias is not finite"):
        train(output_dir="out", overrides=[*SMALL, "guide.checkpoint=sound", "algo.steps=0"])
    assert not Path("broken").exists()
