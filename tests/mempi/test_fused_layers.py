"""The cheaper layers and reading of logits give the numbers and gradients of the libraries' own."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.activations import NewGELUActivation

from mempi.guide import logits
from mempi.models.cpu import matmul
from mempi.models.fused_layers import fuse_layers


def adapted(**options):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 32), NewGELUActivation(), nn.Linear(32, 8, bias=False), nn.Linear(8, 4))
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["0", "2"], init_lora_weights=False, **options)
    plain = get_peft_model(layers, config)
    fused = copy.deepcopy(plain)
    fuse_layers(fused)
    return plain, fused


def gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


@pytest.fixture(params=["onednn", "mkl"])
def either_library(request, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN", request.param == "onednn" and matmul._LINEAR is not None)


@pytest.mark.parametrize("tokens", [1, 5, 13, 17, 32, 1030])
@pytest.mark.parametrize("cast", [False, True])
def test_fused_layers_are_the_plain_ones(tokens, cast, either_library):
    (plain, fused), inputs = adapted(), torch.randn(1, tokens, 8)
    assert list(plain.state_dict()) == list(fused.state_dict())
    close = {"atol": 0.05, "rtol": 0.05} if cast else {}
    with torch.autocast("cpu", torch.bfloat16, enabled=cast):
        expected, found = plain(inputs), fused(inputs)
        with torch.no_grad():
            torch.testing.assert_close(fused(inputs), expected, **close)
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(gradients(fused, found.mean()), gradients(plain, expected.mean()), **close)


@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_a_fused_layer_is_trained_and_its_output_changed_in_place(trained, either_library):
    plain = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 9, bias=False), nn.ReLU(inplace=True), nn.Linear(9, 3))
    for layer in plain.requires_grad_(False)[::3]:
        getattr(layer, trained).requires_grad_()
    fuse_layers(fused := copy.deepcopy(plain))
    inputs = torch.randn(6, 7, 3).permute(2, 1, 0)
    torch.testing.assert_close(*(gradients(model, model(inputs).square().mean()) for model in (fused, plain)))
    assert fused(inputs[:0]).shape == (0, 7, 3)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_dropout": 0.5}, {"use_rslora": True}], ids=str)
def test_an_unusual_adapter_is_left_to_peft(options):
    inputs, found = torch.randn(3, 8), []
    for model in adapted(**options):
        torch.manual_seed(1)
        with model.disable_adapter():
            without = model(inputs)
        found.append((model.train()(inputs), without))
    torch.testing.assert_close(*found)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 8)), max_size=12), st.floats(0.2, 3), st.integers(0, 99))
def test_logits_read_in_chunks_are_the_plain_ones(picks, temperature, seed):
    generator = torch.Generator().manual_seed(seed)
    raw = (3 * torch.randn(5, 9, generator=generator)).requires_grad_()
    rows, targets = torch.tensor([row for row, _ in picks], dtype=torch.long), [target for _, target in picks]
    spread = torch.distributions.Categorical(logits=raw / temperature)
    top_k = torch.distributions.Categorical(logits=raw.topk(logits.TOP_K).values / temperature)
    expected = (spread.logits[rows, targets], spread.entropy()[rows].detach(), top_k.entropy()[rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(logits.CHUNK_NUMBERS, "cpu", 18)
        found = logits.read_logits(raw, rows, targets, temperature)
        weights = torch.randn(2, len(picks), generator=generator)
        slopes = [torch.autograd.grad(weights[0] @ each[0] + weights[1] @ each[2], raw) for each in (found, expected)]
    torch.testing.assert_close((found, slopes[0]), (expected, slopes[1]), atol=1e-4, rtol=1e-4)
