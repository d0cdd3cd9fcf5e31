"""A local model's cache belongs to its weights."""

import json
from pathlib import Path

import torch

from mempi.llm.local_model import LocalModel
from mempi.models.tiny import tiny_model, tiny_tokenizer
from mempi.models.weight_files import weight_files

HELLO = [[{"role": "user", "content": "Hello."}]]


def save_model(seed):
    model = tiny_model()
    torch.manual_seed(seed)
    with torch.no_grad():
        for weights in model.parameters():
            weights.normal_()
    model.save_pretrained("agent")
    tiny_tokenizer().save_pretrained("agent")


def answers(model):
    return model.score(HELLO, [["yes", "no"]]), model.complete(HELLO, max_tokens=6)


def test_a_model_retrained_in_place_does_not_answer_from_the_old_cache():
    save_model(seed=0)
    old_scores, old_replies = answers(LocalModel("agent", "cpu", cache="cache.db"))
    unchanged = LocalModel("agent", "cpu", cache="cache.db")
    assert answers(unchanged) == (old_scores, old_replies)
    assert "model" not in vars(unchanged)  # it was never loaded

    save_model(seed=1)
    scores, replies = answers(LocalModel("agent", "cpu", cache="cache.db"))
    assert (scores, replies) == answers(LocalModel("agent", "cpu"))
    assert scores != old_scores
    assert replies != old_replies


def test_an_adapter_s_weights_include_its_local_base_s():
    for path in map(Path, ("base/model.safetensors", "adapter/adapter_model.safetensors", "adapter/README.md")):
        path.parent.mkdir(exist_ok=True)
        path.write_text("x")
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "base"}))
    assert [name for name, _, _ in weight_files("adapter")] == ["adapter_model.safetensors", "model.safetensors"]
    assert weight_files("some/hub-model") == []
