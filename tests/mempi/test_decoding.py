"""The static cache gives the plain decoder's numbers, and its step can be replayed as a CUDA graph would be."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from helpers import DEVICE, shake, tiny_guide
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mempi import Guide
from mempi.guide import decoding, sampling, token_loops
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.models import cuda_graphs
from mempi.models.tiny import tiny_tokenizer

PROMPTS = [[5, 6, 7, 8, 9], [10, 11], [3] * 20, [12, 13, 14]]
OWNERS = [3, 0, 0, 1, 3, 3]  # out of order, in uneven groups, and with one prompt left out


class Tape(TorchDispatchMode):
    """Records operators with the very tensors and numbers that they were given."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def replay(self):
        """Like a graph, it runs no model code, and puts each result where it was when recorded."""
        for operator, arguments, options, result in self.calls:
            fresh = operator(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def signature(self):
        return [
            (
                operator,
                [value.shape if torch.is_tensor(value) else value for value in tree_leaves([arguments, options])],
            )
            for operator, arguments, options, _ in self.calls
        ]


class TapeRecorder:
    """A stand-in for CUDA's capture. Recording also runs the step, which therefore counts as the first replay."""

    on_own_stream = nullcontext

    def capture(self, step):
        with Tape() as tape:
            step()
        pending = [lambda: None]
        return lambda: pending.pop()() if pending else tape.replay()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(sampling, "FIXED_STEP_DEVICES", {DEVICE})
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda_graphs, "recorder_on", lambda _: TapeRecorder())


@pytest.fixture
def steps(as_on_a_gpu, monkeypatch):
    """A tape of every fixed step, none of which is replayed."""
    tapes = []
    step = token_loops.FixedSteps.step

    def taped(hints):
        tapes.append(Tape())
        with tapes[-1]:
            step(hints)

    monkeypatch.setattr(cuda_graphs, "recorder_on", lambda _: None)
    monkeypatch.setattr(token_loops.FixedSteps, "step", taped)
    return tapes


def guide_of(model_type, lora=None, **options):
    sizes = {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(model_type, **sizes, initializer_range=0.3, eos_token_id=0, **options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    guide = shake(Guide.create("model", PromptFormat(max_hint_tokens=6), lora, DEVICE, "float32"))
    # Once a hint has ended, the two loops give the others different random numbers.
    guide.tokenizer.add_special_tokens({"eos_token": "<never drawn>"})
    return guide


def written(guide, owners=OWNERS, temperature=1.0):
    return guide.write(guide.prefill(PROMPTS), owners, temperature, seed=1)


def plainly_written(guide, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "MOST_LANE_WASTE", 0)
        return written(guide, *arguments)


def assert_same(samples, expected, tolerance=1e-4):
    for sample, plain in zip(samples, expected, strict=True):
        assert (sample.ids, sample.cut_off) == (plain.ids, plain.cut_off)
        assert sample.log_probs == pytest.approx(plain.log_probs, abs=tolerance)
        torch.testing.assert_close(sample.states, plain.states, atol=tolerance, rtol=tolerance)


def assert_scorer_agrees(guide, samples, owners=OWNERS, tolerance=1e-4):
    scores = guide.score([(PROMPTS[owner], sample.ids) for owner, sample in zip(owners, samples, strict=True)])
    sampled = [log_prob for sample in samples for log_prob in sample.log_probs]
    assert scores.log_probs.tolist() == pytest.approx(sampled, abs=tolerance)


@pytest.mark.parametrize("temperature", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("lora", [True, False])
def test_hints_that_share_their_prompts_are_the_plain_ones(lora, temperature, monkeypatch):
    guide = shake(tiny_guide(lora))
    expected = plainly_written(guide, OWNERS, temperature)
    monkeypatch.delattr(decoding.RowEach, "advance")
    assert_same(written(guide, OWNERS, temperature), expected)


@pytest.mark.parametrize("owners", [OWNERS, [2, 0]], ids=["groups", "a hint each"])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen2", {"lora": Lora(), "num_key_value_heads": 2, "intermediate_size": 32}), ("gpt2", {})],
)
def test_a_replayed_step_writes_the_plain_hints(model_type, options, owners, as_on_a_gpu):
    guide = guide_of(model_type, **options)
    assert_same(written(guide, owners), plainly_written(guide, owners))
    assert (guide.step_repeater.captures, guide.step_repeater.obstacle) == (1, None)


@pytest.mark.parametrize("lora", [True, False])
def test_a_replayed_step_in_bfloat16_follows_the_weights_from_batch_to_batch(lora, as_on_a_gpu):
    guide = tiny_guide(lora, "bfloat16")
    written(guide)
    assert_scorer_agrees(guide, written(shake(guide, 0.05)), tolerance=0.25)


def test_every_step_runs_the_same_operators_on_the_same_shapes_and_never_waits(steps):
    guide = tiny_guide(max_hint_tokens=12)
    written(guide)
    assert len(steps) == 11 and all(tape.signature() == steps[0].signature() for tape in steps)
    names = {operator.overloadpacket.__name__ for operator, _ in steps[0].signature()}
    assert not names & {"_local_scalar_dense", "nonzero", "lift_fresh", "rand", "uniform_"}


@pytest.mark.parametrize("lora", [True, False])
def test_no_weight_and_no_cache_is_cast_after_the_first_step(lora, steps):
    guide = tiny_guide(lora, "bfloat16")
    assert guide.trees.limit  # or this trial would do the casting
    written(guide)
    matrices = {weight.data_ptr() for weight in guide.trainable_weights().values() if weight.dim() == 2}

    def casts(tape):
        return [arguments[0] for operator, arguments, *_ in tape.calls if operator is torch.ops.aten._to_copy.default]

    assert any(tensor.data_ptr() in matrices for tensor in casts(steps[0]))
    assert not any(tensor.data_ptr() in matrices for tensor in casts(steps[1]))
    assert max(tensor.numel() for tensor in casts(steps[1])) == len(OWNERS) * 257  # the logits


def test_a_prompts_keys_are_read_once_for_all_its_hints(steps):
    written(tiny_guide(), [0] * 8 + [2] * 8)
    keys = [arguments[1] for operator, arguments, *_ in steps[0].calls if "scaled_dot_product" in str(operator)]
    assert [tuple(layer.shape) for layer in keys] == [(2, 2, decoding.lane_length(20, 8 * 6), 16)] * 2


def test_hints_may_end_between_two_looks_and_the_loop_stops_when_all_have(steps):
    guide = shake(tiny_guide(max_hint_tokens=40))
    unended = written(guide)
    guide.tokenizer.eos_token_id = unended[0].ids[3]
    samples = written(guide)
    assert len(samples[0].ids) <= 4 and not samples[0].cut_off and any(sample.cut_off for sample in samples)
    assert_scorer_agrees(guide, samples)

    guide.tokenizer.eos_token_id = written(guide, [0], 0.0)[0].ids[2]
    steps.clear()
    written(guide, [0, 0], 0.0)
    assert len(steps) == token_loops.LOOK_EVERY


def test_a_model_that_waits_for_the_device_is_not_captured(as_on_a_gpu, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # it compares the positions with its limit
    guide = guide_of("llama", intermediate_size=32, rope_parameters=rope)
    for _ in range(2):
        assert_same(written(guide), plainly_written(guide))
    assert guide.step_repeater.captures == 0 and caplog.text.count("without a CUDA graph") == 1


@pytest.mark.parametrize(("failure", "is_final"), [(RuntimeError, True), (torch.OutOfMemoryError, False)])
def test_after_a_failed_capture_the_steps_run_plainly(failure, is_final, as_on_a_gpu, monkeypatch):
    class Refusing(TapeRecorder):
        def capture(self, step):
            raise failure("no capture")

    monkeypatch.setattr(cuda_graphs, "recorder_on", lambda _: Refusing())
    guide = guide_of("gpt2")
    assert_same(written(guide), plainly_written(guide))
    assert bool(guide.step_repeater.obstacle) == is_final


@pytest.mark.parametrize("is_shared", [True, False])
def test_prompts_read_in_several_passes_give_what_one_pass_gives(is_shared, monkeypatch):
    guide = shake(tiny_guide())
    whole = guide.prefill(PROMPTS)
    greedy = written(guide, OWNERS, 0.0)
    likeliest = guide.likeliest(guide.prefill(PROMPTS), [3, 2, 0, 3])
    monkeypatch.setattr(sampling, "READING_PASS_TOKENS", 6)
    if not is_shared:
        monkeypatch.setattr(sampling, "MOST_LANE_WASTE", 0)
    in_passes = guide.prefill(PROMPTS)
    assert len(in_passes._caches) == 3
    torch.testing.assert_close(
        (in_passes.features, in_passes.logits), (whole.features, whole.logits), atol=1e-4, rtol=0
    )
    assert_same(written(guide, OWNERS, 0.0), greedy)
    assert_scorer_agrees(guide, written(guide))
    assert guide.likeliest(in_passes, [3, 2, 0, 3]) == likeliest


def test_one_large_group_does_not_give_every_prompt_its_room(monkeypatch):
    guide = tiny_guide()
    monkeypatch.delattr(decoding.SharedPrompts, "__init__")
    owners = [0] * 100 + list(range(1, 20))
    assert len(guide.write(guide.prefill([[number] for number in range(1, 21)]), owners, 1.0)) == len(owners)
