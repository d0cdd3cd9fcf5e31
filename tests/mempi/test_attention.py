"""Prefix trees and padded prompts give the plain numbers, with no mask over a prompt."""

import copy
from collections import Counter

import pytest
import torch
from helpers import DEVICE, shake, tiny_guide
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import cross_entropy_terms
from mempi.guide import batching, prefix_trees, sampling, tree_support
from mempi.guide.prompt import PromptFormat
from mempi.guide.scoring import score_plain, score_tree
from mempi.memory.parammem.prefix import PrefixGuide
from mempi.models.attention import use_layouts

FLOAT = torch.empty(0, device=DEVICE)
BRANCHES = [([5, 6, 7, 3, 4], [8, 9, 10, 11]), ([5, 6, 7, 3, 4], [8, 13, 14]), ([5, 16], [17, 18, 19, 20]), ([3], [])]
IDS = st.lists(st.integers(1, 3), max_size=5)
FAMILIES = st.lists(st.tuples(IDS.filter(len), st.lists(IDS, min_size=1, max_size=3)), min_size=1, max_size=6)


class Calls(TorchFunctionMode):
    def __init__(self):
        self.counts = Counter()
        self.attention = []  # queries, mask, and whether cuDNN was allowed

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.counts[function.__name__] += 1
        if function.__name__ == "scaled_dot_product_attention":
            mask = arguments[3] if len(arguments) > 3 else (options or {}).get("attn_mask")
            self.attention.append((arguments[0].shape[2], mask, torch.backends.cuda.cudnn_sdp_enabled()))
        return function(*arguments, **(options or {}))


def model_of(kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 30}
    heads = {} if kind == "gpt2" else {"num_key_value_heads": 2, "head_dim": 4, "intermediate_size": 16}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, initializer_range=0.3)).eval()


def prefix_guide():
    return shake(PrefixGuide.start("tiny", PromptFormat(max_hint_tokens=4), 3, False, DEVICE, "float32"))


@pytest.mark.parametrize("tree_tokens", [1, 512])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_trees_give_the_plain_numbers_and_gradient(kind, dense, tree_tokens, monkeypatch):
    monkeypatch.setattr(prefix_trees, "TREE_TOKENS", tree_tokens)
    plain = model_of(kind)
    model = copy.deepcopy(plain)
    assert dense or use_layouts(model)
    found = score_tree(model, BRANCHES, 1.0, FLOAT, dense)
    expected = score_plain(plain, BRANCHES, 1.0, FLOAT)
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(scores.log_probs.sum(), list(each.parameters()))
        for scores, each in ((found, model), (expected, plain))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@settings(max_examples=40)
@given(FAMILIES, st.integers(1, 30))
def test_a_node_sees_exactly_its_own_branchs_earlier_tokens(families, tree_tokens):
    branches = [(prompt, hint) for prompt, hints in families for hint in hints]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_trees, "TREE_TOKENS", tree_tokens)
        trees = prefix_trees.PrefixTrees(branches, FLOAT)
    visible = trees.layout.dense_mask()[0, 0] == 0
    for (prompt, hint), path in zip(branches, trees.paths, strict=True):
        for written, node in enumerate(path):
            seen = visible[node].nonzero()[:, 0].tolist()
            assert [trees.tokens[each] for each in seen] == [*prompt, *hint[:written]]
            assert [trees.positions[each] for each in seen] == list(range(len(seen)))


def test_no_mask_covers_a_long_prompt_and_cudnn_is_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    guide = tiny_guide(max_hint_tokens=3)
    prompts = [[1] * 700, [2] * 600]
    assert not guide.trees.dense
    with Calls() as calls:
        samples = guide.write(guide.prefill(prompts), [0, 0, 1, 1], 1.0)
        guide.score_once([(prompts[number // 2], each.ids) for number, each in enumerate(samples)])
    assert max(queries for queries, mask, _ in calls.attention if mask is None) >= 700
    assert max(mask.shape[2] for _, mask, _ in calls.attention if mask is not None) <= 4
    assert not any(allowed for _, _, allowed in calls.attention)


@pytest.mark.parametrize("make", [lambda: shake(tiny_guide(max_hint_tokens=4)), prefix_guide], ids=["lora", "prefix"])
def test_padded_prompts_without_a_mask_are_the_plain_ones(make, monkeypatch):
    guide = make()
    prompts = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]
    expected = guide.write(guide.prefill(prompts), [0, 1, 2])
    monkeypatch.setattr(sampling, "TREE_TOKENS", 0)
    with Calls() as calls:
        prefill = guide.prefill(prompts)
    assert all(mask is None for _, mask, _ in calls.attention[-6:])
    for one, other in zip(guide.write(prefill, [0, 1, 2]), expected, strict=True):
        assert (one.ids, one.log_probs) == (other.ids, pytest.approx(other.log_probs, abs=1e-4))


def test_a_checkpointed_prefix_gets_the_plain_gradient():
    found = []
    for tokens, runs in ((500, 1), (2, 2)):
        guide, calls = prefix_guide(), []
        engine = Engine(guide, micro_batch_tokens=tokens)
        guide.backbone.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        engine.backward(cross_entropy_terms(engine, BRANCHES[:2]))
        assert len(calls) == runs
        found.append([weight.grad for weight in engine.weights.values()])
    torch.testing.assert_close(*found)
    assert found[0][0].abs().max() > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("ignored", [{"position_ids": None}, {"layout": None, "attention_mask": None}], ids=str)
def test_a_model_that_ignores_positions_or_mask_loses_its_trees_with_a_warning(ignored, dtype, monkeypatch):
    warnings = []
    monkeypatch.setattr(tree_support.log, "warning", lambda *said: warnings.append(said))
    assert tiny_guide(dtype=dtype).trees == (4096, False) and not warnings
    guide = tiny_guide(dtype=dtype)
    guide.backbone.get_decoder().register_forward_pre_hook(
        lambda _, arguments, options: (arguments, {**options, **ignored}), with_kwargs=True
    )
    assert guide.trees.limit == 0 and len(warnings) == 1


def test_a_model_that_drops_the_layout_gets_a_dense_mask():
    guide = tiny_guide()
    guide.backbone.get_decoder().register_forward_pre_hook(
        lambda _, arguments, options: (arguments, {**options, "layout": None}), with_kwargs=True
    )
    assert guide.trees == (4096, True)
    torch.testing.assert_close(guide.score(BRANCHES), score_plain(guide.backbone, BRANCHES, 1.0, FLOAT))


@given(FAMILIES, st.integers(1, 40), st.integers(1, 8))
def test_micro_batches_cover_the_branches_and_feed_every_rank(families, budget, ranks):
    branches = [(prompt, hint) for prompt, hints in families for hint in hints]
    cuts = batching.micro_batches(branches, budget, float("inf"), ranks)
    assert [each for cut in cuts for each in branches[cut]] == branches
    prompts = len(prefix_trees.families(branches))
    assert sum(len(prefix_trees.families(branches[cut])) for cut in cuts) == prompts
    assert len(cuts) == prompts or len(cuts) % ranks == 0
