import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import DEVICE, shake, tiny_guide

from mempi import Guide, MempiError
from mempi.finetuning.sft import fine_tune
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.guide.scoring import score_plain
from mempi.models.loading import load_model
from mempi.models.tiny import tiny_model, tiny_tokenizer
from mempi.types import Entry

INPUTS = [("a", ""), ("a longer task", " and what is seen"), ("third", "?")]
SMALL = {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "eos_token_id": 0}
WIDE = {**SMALL, "intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.3}


def sample(guide, temperature=1.0):
    prompts = [guide.encode(*shown) for shown in INPUTS]
    owners = [0, 0, 1, 2, 2, 2]
    samples = guide.write(guide.prefill(prompts), owners, temperature, seed=3)
    return [(prompts[owner], each.ids) for owner, each in zip(owners, samples, strict=True)], samples


def assert_first_ratio_is_one(guide, temperature=1.0, tolerance=1e-4):
    branches, samples = sample(guide, temperature)
    sampled = [value for each in samples for value in each.log_probs]
    assert guide.score(branches, temperature).log_probs.tolist() == pytest.approx(sampled, abs=tolerance)


def test_a_new_guide_is_undecided():
    assert tiny_guide().advise("anything").speak_probability == 0.5


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.5])
def test_the_models_own_generation_settings_shape_nothing(temperature):
    guide = shake(tiny_guide())
    before, _ = sample(guide, temperature)
    guide.backbone.generation_config.update(do_sample=True, top_k=1, top_p=0.1, repetition_penalty=5.0)
    assert sample(guide, temperature)[0] == before
    assert_first_ratio_is_one(guide, temperature)


def test_samples_follow_the_distribution():
    guide = tiny_guide(max_hint_tokens=1)
    samples = guide.write(guide.prefill([guide.encode("a", "")]), [0] * 4000, 0.5)
    likeliest = max(samples, key=lambda each: each.log_probs)
    assert samples.count(likeliest) / 4000 == pytest.approx(math.exp(likeliest.log_probs[0]), abs=0.025)


def test_each_prompt_is_encoded_once_however_many_hints_it_gets():
    guide, shapes = tiny_guide(), []
    sample(guide)  # the first call also tries the model out
    guide.backbone.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    sample(guide)
    assert shapes[0][0] == len(INPUTS) and all(shape.numel() <= 6 for shape in shapes[1:])


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {**SMALL, "resid_pdrop": 0.5, "attn_pdrop": 0.5, "initializer_range": 0.3}),
        ("qwen2", WIDE),
        ("mistral", {**WIDE, "sliding_window": 8}),
        ("gemma2", {**WIDE, "head_dim": 8, "final_logit_softcapping": 2.0}),
        ("bloom", {**SMALL, "initializer_range": 0.3}),
        ("opt", {**SMALL, "ffn_dim": 32, "word_embed_proj_dim": 8}),
        ("mamba", {**SMALL, "state_size": 4}),
    ],
)
def test_other_architectures_sample_and_score_alike(model_type, options):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **options))
    model.save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    guide = Guide.create("model", PromptFormat(max_hint_tokens=5), None, DEVICE, "float32")
    assert_first_ratio_is_one(guide)  # with dropout on, it would not be
    assert guide.advise("task").speak_probability == 0.5


@pytest.mark.parametrize("lora", [True, False])
def test_bfloat16_keeps_trained_weights_in_float32(lora):
    guide = tiny_guide(lora, dtype="bfloat16")
    assert {weight.dtype for weight in guide.trainable_weights().values()} == {torch.float32}
    assert_first_ratio_is_one(guide, tolerance=0.2)


def test_the_tree_gives_the_plain_gradient_from_fewer_tokens():
    guide, tokens = shake(tiny_guide()), []
    branches, _ = sample(guide)
    branches = [(branches[0][0], ()), branches[0], *branches]
    weights = list(guide.trainable_weights().values())
    guide.score(branches)
    guide.backbone.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    tree, plain = guide.score(branches), score_plain(guide.backbone, branches, 1.0, torch.empty(0, device=DEVICE))
    gradients = [torch.autograd.grad(each.log_probs.sum() + each.features.sum(), weights) for each in (tree, plain)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)
    assert tokens[0] < 0.8 * sum(tokens[1:])


def test_a_batch_gives_what_single_calls_give():
    guide = shake(tiny_guide())
    for together, shown in zip(guide.advise_batch(INPUTS), INPUTS, strict=True):
        alone = guide.advise(*shown)
        assert (alone.text, alone.speak_probability) == (together.text, pytest.approx(together.speak_probability))


def test_the_threshold_decides():
    guide = tiny_guide()
    assert guide.advise("task").text
    guide.threshold = 0.6
    assert guide.advise("task").text is None


def test_the_guide_learns_to_stop_though_pad_and_end_share_an_id():
    guide = tiny_guide()
    assert guide.tokenizer.pad_token_id == guide.tokenizer.eos_token_id
    assert guide.write(guide.prefill([guide.encode("a", "")]), [0])[0].cut_off
    bank = [Entry("a", "", "go"), Entry("bbb", "", "stay")]
    fine_tune(guide, bank, epochs=60, learning_rate=1e-2, batch_size=2, seed=0)
    assert [guide.advise(entry.task).text for entry in bank] == ["go", "stay"]


@pytest.mark.parametrize("chat", [False, True])
def test_only_the_observation_is_shortened(chat):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "[{{ messages[0].content }}]{% if add_generation_prompt %}reply:{% endif %}"
    shape = PromptFormat("{observation}|{task}", chat, max_prompt_tokens=40)
    ids = shape.encode(tokenizer, "the whole task", "seen " * 100)
    assert len(ids) == 40
    assert tokenizer.decode(ids).endswith(" ...|the whole task" + "]reply:" * chat)
    with pytest.raises(MempiError, match="max_prompt_tokens is 40"):
        shape.encode(tokenizer, "long task " * 10, "")
    assert tokenizer.eos_token_id not in shape.encode(tokenizer, "<|end|>", "{task}")


@pytest.mark.parametrize("lora", [True, False])
def test_a_saved_guide_is_the_same_guide_and_holds_no_pickle(lora):
    guide = shake(tiny_guide(lora))
    guide.threshold = 0.3
    guide.save_pretrained("guide")
    loaded = Guide.from_pretrained("guide", DEVICE, "float32")
    assert loaded.advise_batch(INPUTS) == guide.advise_batch(INPUTS) != tiny_guide(lora).advise_batch(INPUTS)
    assert (loaded.threshold, loaded.trainable_weights().keys()) == (0.3, guide.trainable_weights().keys())
    assert {path.suffix for path in Path("guide").iterdir()} == {".json", ".safetensors"}


def test_an_adapter_finds_a_local_base_model_from_another_folder(monkeypatch):
    tiny_guide(lora=False).save_pretrained("base")
    Guide.create("base", PromptFormat(), Lora(), DEVICE).save_pretrained("elsewhere/guide")
    monkeypatch.chdir("elsewhere")
    assert Guide.from_pretrained("guide").advise("task").speak_probability == 0.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("guide.json", None, "not a guide folder"),
        ("guide.json", "{", "not valid JSON"),
        ("guide.json", json.dumps({"format": 99}), "format 99"),
        ("guide.json", json.dumps({"format": 1}), "missing or wrong field"),
        ("adapter_model.safetensors", None, "has no adapter_model"),
        ("decision_head.safetensors", "cut", "decision_head"),
    ],
)
def test_a_damaged_guide_names_the_cause(name, content, message):
    tiny_guide().save_pretrained("guide")
    Path("guide", name).unlink() if content is None else Path("guide", name).write_text(content)
    with pytest.raises(MempiError, match=message):
        Guide.from_pretrained("guide")


def test_saving_does_not_replace_a_folder_of_other_files():
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    with pytest.raises(MempiError, match="not a guide"):
        tiny_guide().save_pretrained("notes")
    assert Path("notes/mine.txt").read_text() == "keep"


def test_threads_that_load_at_once_each_get_the_whole_model():
    config = tiny_model().config
    config.tie_word_embeddings = True
    saved = transformers.LlamaForCausalLM(config)
    saved.save_pretrained("tied")
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: load_model("tied", torch.device("cpu"), torch.float32), range(8)))
    assert all(torch.equal(each.lm_head.weight, saved.lm_head.weight) for each in models)
    assert all(each.lm_head.weight is each.get_input_embeddings().weight for each in models)


def test_a_prompt_leaves_room_for_the_hint_in_a_model_with_learned_positions(caplog):
    config = transformers.GPT2Config(**SMALL, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained("short")
    tiny_tokenizer().save_pretrained("short")
    guide = Guide.create("short", PromptFormat(max_hint_tokens=8), Lora(), DEVICE)
    assert guide.prompt.max_prompt_tokens == 55 and "reads at most 64 tokens" in caplog.text
    assert len(guide.encode("a", "x" * 500)) == 55
    fine_tune(guide, [Entry("a", "x" * 500, "y" * 8)], epochs=1, learning_rate=1e-3, batch_size=1, seed=0)
    assert guide.advise_batch([("a", "x" * 500)], threshold=0)[0].speak_probability is not None
    guide.prompt = replace(guide.prompt, max_hint_tokens=30)  # as both stages do for a bank with long hints
    fine_tune(guide, [Entry("a", "x" * 500, "y" * 30)], epochs=1, learning_rate=1e-3, batch_size=1, seed=0)
    assert guide.prompt.max_prompt_tokens == 33
    with pytest.raises(MempiError, match=r"lower guide\.prompt\.max_hint_tokens"):
        Guide.create("short", PromptFormat(max_hint_tokens=64), None, DEVICE)
