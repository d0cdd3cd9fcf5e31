"""Batches on a GPU are sized from what a token really takes."""

import pytest
import torch
import transformers
from helpers import config as train_config
from helpers import tiny_guide

from mempi.agents.local import LocalAgent
from mempi.guide import batching
from mempi.llm.local_model import default_batch_tokens
from mempi.models.token_bytes import cache_bytes_per_token
from mempi.sizing.peak_memory import GIB, Batch, Model, sampling_bytes
from mempi.sizing.shapes import QWEN_7B, shape_of


@pytest.mark.parametrize("lora", [True, False])
def test_a_batchs_cache_fills_its_share_of_the_card_in_either_precision(lora, monkeypatch):
    card = 40 * 2**20
    monkeypatch.setattr("mempi.guide.guide.gpu_bytes", lambda _: card)
    guide = tiny_guide(lora, "bfloat16")
    (read,) = guide.prefill([[5]])._caches
    token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in read.cache.layers)
    assert 0.7 < guide.batch_tokens * token_bytes / (batching.CACHE_SHARE * card) <= 1


def test_the_estimate_counts_a_whole_models_cache_in_float32():
    whole = Model.with_lora(QWEN_7B, None, 2)
    few, more = (sampling_bytes(whole, Batch(prompts, 4096, 1, 1)) for prompts in (100, 101))
    assert more - few == 4096 * 2 * 28 * 512 * 4


def test_heads_that_are_wider_than_usual_are_counted():
    config = transformers.Qwen3Config(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=128)
    config.save_pretrained("model")
    assert cache_bytes_per_token(shape_of("model").config(), 2) == 2 * config.num_hidden_layers * 2 * 128 * 2


@pytest.mark.parametrize(("gib", "tokens"), [(None, 2048), (1, 2048), (40, 73_728), (80, 131_072)])
def test_sampling_batches_grow_with_the_gpu(gib, tokens):
    assert batching.prompt_batch_tokens(QWEN_7B.config(), 2, gib and gib * GIB) == tokens


def test_a_step_of_the_papers_is_one_batch_on_80_gb():
    config = QWEN_7B.config()
    step = 16 * (4096 + 8 * batching.hint_share(config, 2, 96))
    assert step <= batching.prompt_batch_tokens(config, 2, 74 * GIB)


def test_a_local_agents_batches_follow_the_gpu_unless_they_are_given(monkeypatch):
    assert LocalAgent("tiny", device="cpu").language_model.batch_tokens == 1024
    monkeypatch.setattr("mempi.llm.local_model.gpu_bytes", lambda _: 80 * GIB)
    configured = train_config("agent=local").agent["batch_tokens"]
    assert LocalAgent("tiny", batch_tokens=configured).language_model.batch_tokens == 16_384
    assert LocalAgent("tiny", batch_tokens=1024).language_model.batch_tokens == 1024
    sizes = [default_batch_tokens(QWEN_7B.config(), torch.bfloat16.itemsize, gib * GIB) for gib in (24, 80)]
    assert sizes == [2048, 8192]
