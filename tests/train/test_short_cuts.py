"""The update's short cuts give the loss and the gradient of the plain way, and Stage 2's give the same run."""

from collections import Counter

import pytest
import torch
from helpers import DOORS, ON_POLICY, Parrot, config, shake, tiny_guide
from safetensors.torch import load_file
from updates import gradient, play, settings, without_short_cuts

from mempi_configs.schema import DistributedConfig
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.launching import run_training
from mempi_train.rl.update import Updater


def gated_on_open_doors(episode, _):
    return len(set(episode.hint or "")) / 6 + 5 * ("open" in episode.task.id and not episode.hint)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        ["algo.kl_weight=0"],
        ["algo.kl_weight=0.1"],
        ["algo.kl_weight=0", "algo.entropy_weight=0.1"],
        ["algo.kl_weight=0", "algo.decision=policy", "algo.detach_decision=false"],
    ],
    ids=" ".join,
)
def test_the_fast_update_is_the_plain_one(options, recompute):
    algo, guide = settings("algo.temperature=0.15", *options), tiny_guide()
    plain_guide, process_group = tiny_guide(), ProcessGroup(options=DistributedConfig(gradient_checkpointing=recompute))
    fast, plain = Updater(guide, algo, process_group), Updater(plain_guide, algo)
    groups = play(shake(guide), algo, gated_on_open_doors)
    shake(plain_guide)
    hints = [(group.context, branch.ids) for group in groups for branch in group.branches]
    assert len(set(hints)) < len(hints)  # some are merged
    loss, found = fast.backward(groups)["content_loss"], gradient(fast, groups)
    with without_short_cuts():
        assert loss == pytest.approx(plain.backward(groups)["content_loss"], rel=1e-5, abs=1e-6)
        expected = gradient(plain, groups)
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("tokens", "allowed", "runs"), [(500, True, 1), (5, True, 2), (5, False, 1)])
def test_only_a_pass_that_cannot_be_cut_to_size_is_recomputed(tokens, allowed, runs):
    algo, guide, calls = settings("algo.kl_weight=0", f"algo.micro_batch_tokens={tokens}"), shake(tiny_guide()), []
    groups = play(guide, algo, tasks=["0 locked"])
    expected = gradient(Updater(shake(tiny_guide()), settings("algo.kl_weight=0")), groups)
    updater = Updater(guide, algo, ProcessGroup(options=DistributedConfig(recompute_long_passes=allowed)))
    guide.backbone.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradient(updater, groups), expected)
    assert len(calls) == runs


@pytest.mark.parametrize(("kl_weight", "prompts"), [(0, 2), (0.1, 3)])
def test_a_gated_group_runs_only_for_its_kl_term(kl_weight, prompts, monkeypatch):
    algo, guide, scored = settings(f"algo.kl_weight={kl_weight}"), tiny_guide(), set()
    groups, score_once = play(guide, algo, gated_on_open_doors), guide.score_once

    def watched(branches, *rest):
        scored.update(tuple(prompt) for prompt, _ in branches)
        return score_once(branches, *rest)

    monkeypatch.setattr(guide, "score_once", watched)
    Updater(guide, algo).backward(groups)
    assert len(scored) == prompts


def test_no_task_and_hint_is_played_twice_and_the_run_is_the_same(monkeypatch):
    def run(folder):
        turns, act = [], Parrot.act
        with monkeypatch.context() as patch:
            patch.setattr(Parrot, "act", lambda self, new: turns.extend(new) or act(self, new))
            options = [
                "guide=tiny",
                "distill.enabled=false",
                "algo.imitation_weight=0",
                "algo.temperature=0.3",
                ON_POLICY,
            ]
            run_training(
                config(*DOORS, *options, "algo.steps=4", "guide.prompt.max_hint_tokens=2", "memories=[]", folder)
            )
        weights = load_file(f"{folder.split('=')[1]}/checkpoints/step-000004/trainer.safetensors")
        return max(Counter((turn.task.id, turn.hint) for turn in turns).values()), weights

    most, weights = run("output_dir=reusing")
    monkeypatch.setattr(Parrot, "deterministic", False)
    most_of_all, plain_weights = run("output_dir=playing")
    assert most == 1 < most_of_all
    torch.testing.assert_close(weights, plain_weights, atol=0, rtol=0)
