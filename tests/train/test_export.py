import json
import re
import shutil
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
from helpers import config, shake, tiny_guide
from huggingface_hub import HfApi
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mempi import Guide, MempiError
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.models.tiny import tiny_model
from mempi_train.commands import export

STORED = Path(__file__).parents[1] / "stored" / "run-1"


def exported(*overrides):
    export.export(config("output_dir=out", *overrides, name="export"))
    return Path("out/README.md").read_text()


def by_the_card(card, task, observation):
    scope = {"folder": "out", "task": task, "observation": observation}
    code = re.findall(r"```python\n(.*?)```", card, re.DOTALL)[-1]
    assert "mempi" not in code
    exec(code, scope)
    return scope["hint"], scope["speak_probability"]


@pytest.mark.parametrize(
    ("source", "measured"),
    [("", "| mempi | 4 |"), ("checkpoints/step-000002", "| mempi | 4 |"), ("distilled", "None were")],
)
def test_a_card_has_the_results_of_those_very_weights(source, measured):
    assert measured in exported(f"checkpoint={STORED / source}")
    assert not list(Path("out").glob("trainer.*"))


def test_an_unfinished_run_gives_its_best_checkpoint():
    shutil.copytree(STORED, "run", ignore=shutil.ignore_patterns("guide", "results.json"))
    assert "On the validation tasks" in exported("checkpoint=run")


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_a_merged_export_is_the_guide_in_plain_transformers(threshold):
    guide = shake(tiny_guide(), 0.1)
    guide.threshold = threshold
    guide.save_pretrained("mine")
    hint, probability = by_the_card(exported("checkpoint=mine", "merge=true"), "Fetch it.", "A hall.")
    expected = guide.advise("Fetch it.", "A hall.")
    assert (hint, probability) == (expected.text, pytest.approx(expected.speak_probability, abs=1e-4))
    merged, base = (
        each.model.layers[0].mlp.up_proj.weight for each in (AutoModelForCausalLM.from_pretrained("out"), tiny_model())
    )
    assert not torch.allclose(merged, base, atol=1e-3) and not list(Path("out").glob("adapter*"))


def test_so_is_an_adapter_on_a_real_chat_model():
    prompt = PromptFormat(chat=True, max_hint_tokens=4)
    guide = shake(Guide.create("HuggingFaceTB/SmolLM2-135M-Instruct", prompt, Lora(2, 2), "cpu"), 0.01)
    guide.threshold = 0.0
    guide.save_pretrained("mine")
    card, expected = exported("checkpoint=mine"), guide.advise("Fetch it.", "A hall.")
    assert 'base_model: "HuggingFaceTB/SmolLM2-135M-Instruct"' in card
    assert by_the_card(card, "Fetch it.", "A hall.") == (
        expected.text,
        pytest.approx(expected.speak_probability, abs=1e-3),
    )


def test_a_whole_model_in_shards():
    guide = shake(tiny_guide(lora=False))
    guide.save_pretrained("mine")
    Path("mine/model.safetensors").unlink()
    guide.backbone.save_pretrained("mine", max_shard_size="40KB")
    exported("checkpoint=mine")
    assert len(list(Path("mine").glob("model-*"))) > 1 and Guide.from_pretrained("out").advise("a") == guide.advise("a")


def test_an_export_that_lost_its_training_is_refused(monkeypatch):
    shake(tiny_guide(), 0.1).save_pretrained("mine")
    exported("checkpoint=mine")
    monkeypatch.setattr("peft.tuners.lora.layer.Linear.merge", lambda *_, **__: None)
    with pytest.raises(MempiError, match="differs from the checkpoint"):
        exported("checkpoint=mine", "merge=true")
    assert Path("out/adapter_model.safetensors").exists()


def test_nothing_of_the_users_is_replaced():
    tiny_guide().save_pretrained("mine")
    Path("out").mkdir()
    Path("out/notes.txt").touch()
    for options, message in {
        "mine": "is not a guide;",
        "mine output_dir=mine": "within",
        "no output_dir=x": "no guide.json",
    }.items():
        with pytest.raises(MempiError, match=message):
            exported(*f"checkpoint={options}".split())


@pytest.mark.parametrize("holds_guide", [True, False])
def test_a_push_to_a_repository_that_exists(monkeypatch, holds_guide):
    monkeypatch.setattr(export, "HfApi", api := create_autospec(HfApi))
    hub = api.return_value
    hub.file_exists.return_value, hub.repo_info.return_value.private = holds_guide, False
    with pytest.raises(MempiError, match=r"is public\. Give private=false"):
        export._push(Path("out"), "me/guide", private=True)
    hub.upload_folder.assert_not_called()
    hub.upload_folder.side_effect = ValueError("Invalid metadata in README.md.\n- the reason")
    with pytest.raises(MempiError, match="the reason"):
        export._push(Path("out"), "me/guide", private=False)
    assert ("adapter_config.json" in (hub.upload_folder.call_args.kwargs["delete_patterns"] or ())) == holds_guide


def test_a_push_leaves_another_model_alone(monkeypatch):
    monkeypatch.setattr(export, "HfApi", api := create_autospec(HfApi))
    api.return_value.file_exists.side_effect = lambda repository, name: name == "config.json"
    with pytest.raises(MempiError, match="not a guide"):
        export._push(Path("out"), "me/model", private=False)
    api.return_value.upload_folder.assert_not_called()


def test_the_push(monkeypatch):
    tiny_guide().save_pretrained("mine")
    monkeypatch.setattr(export, "HfApi", hub := create_autospec(HfApi))
    exported("checkpoint=mine", "push_to=me/guide")
    hub.return_value.create_repo.assert_called_once_with("me/guide", private=True, exist_ok=True)
    hub.return_value.upload_folder.side_effect = OSError("no route")
    with pytest.raises(MempiError, match="out is written, but the push to me/guide failed: no route"):
        exported("checkpoint=mine", "push_to=me/guide")


def test_vllm_finds_a_merged_model_by_its_index():
    """Its loader reads every safetensors file in the folder, unless an index names the model's."""
    tiny_guide().save_pretrained("mine")
    card = exported("checkpoint=mine", "merge=true")
    index = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert index == dict.fromkeys(tiny_model().state_dict(), "model.safetensors")
    assert "vllm serve . " in card and "always speaks there" in card


@pytest.mark.parametrize(("rank", "option"), [(8, ""), (16, ""), (24, " --max-lora-rank 32")])
def test_an_adapter_meets_vllms_rules(rank, option):
    Guide.create("tiny", PromptFormat(), Lora(rank), "cpu").save_pretrained("mine")
    assert f"vllm serve tiny --enable-lora --lora-modules guide=.{option}\n" in exported("checkpoint=mine")
    adapter = json.loads(Path("out/adapter_config.json").read_text())
    assert adapter["bias"] == "none" and not any(adapter[key] for key in ("modules_to_save", "use_dora", "lora_bias"))
    names = load_file("out/adapter_model.safetensors")
    assert all(re.fullmatch(r"base_model\.model\.model\..*_proj\.lora_[AB]\.weight", name) for name in names)


def test_a_new_threshold_is_stored_and_the_card_says_which_one_was_measured():
    card = exported(f"checkpoint={STORED}", "threshold=0.25")
    assert Guide.from_pretrained("out").threshold == 0.25 and "and this export has 0.25" in card
