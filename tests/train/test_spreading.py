"""Work and memory are spread over the ranks, and batches are sized to the device."""

from types import SimpleNamespace

import pytest
import torch
from helpers import Doors, Parrot, config, shake, tiny_guide

from mempi.rollout.gym.loop import gym_scheduler
from mempi_train import preflight
from mempi_train.rl.reference import Reference
from mempi_train.rl.sampling import plan_groups


def contexts(count):
    return gym_scheduler(Doors(), Parrot()).contexts(["0 locked", "1 open"]) * (count // 2)


@pytest.mark.parametrize("lora", [True, False])
def test_a_rounded_reference_gives_the_very_numbers_of_the_first_guide(lora):
    guide, branches = shake(tiny_guide(lora, dtype="bfloat16")), [([5, 6], [7, 8, 9])]
    expected = guide.score(branches).log_probs
    reference = Reference(guide, SimpleNamespace(rank=0, size=1))
    assert torch.bfloat16 in {each.dtype for each in reference.shards.values()}
    with torch.no_grad():
        for weight in guide.trainable_weights().values():
            weight.mul_(1.5)
    assert not torch.equal(guide.score(branches).log_probs, expected)
    with reference.gathered() as model:
        assert torch.equal(guide.score(branches, model=model).log_probs, expected)


def test_each_rank_keeps_its_share_of_a_whole_models_reference():
    guide = tiny_guide(lora=False)
    ranks = [Reference(guide, SimpleNamespace(rank=rank, size=3)).shards for rank in range(3)]
    for name, weight in guide.trainable_weights().items():
        assert torch.equal(torch.cat([shards[name] for shards in ranks])[: weight.numel()], weight.flatten())
        assert ranks[1][name].untyped_storage().nbytes() <= 4 * (weight.numel() / 3 + 1)


@pytest.mark.parametrize(("batch_tokens", "batches"), [(32_768, [20]), (1, [1] * 20)])
def test_a_gpus_batches_follow_its_memory(batch_tokens, batches, monkeypatch):
    guide, seen = tiny_guide(max_hint_tokens=2), []
    guide.gpu_bytes, guide.batch_tokens, prefill = 2**36, batch_tokens, guide.prefill
    monkeypatch.setattr(guide, "prefill", lambda prompts: seen.append(len(prompts)) or prefill(prompts))
    plan = plan_groups(guide, contexts(20), lambda _: [False, True, True], 1.0, seed=0)
    assert seen == batches and [sum(map(bool, hints)) for _, hints in plan] == [2] * 20


def test_another_engine_gets_all_of_a_steps_hints_in_one_call():
    guide, calls = tiny_guide(), []
    guide.batch_tokens = 1
    plan = plan_groups(guide, contexts(4), lambda _: [True, False], 1.0, 0, lambda each, _: calls.append(each) or each)
    assert len(calls) == 1 and all(hints == [group.prompt, None] for group, hints in plan) and len(plan) == 4


def test_a_batch_of_fewer_prompts_than_ranks_is_warned_of(monkeypatch):
    said = []
    monkeypatch.setattr(preflight.log, "warning", lambda text, *values: said.append(text % values))
    preflight.warn_of_idle_ranks(config("distill.batch_size=16", "algo.tasks_per_step=8"), 16)
    assert said == ["algo.tasks_per_step=8 leaves 8 of the 16 ranks idle; raise it, or use fewer"]
