import copy
import random
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from helpers import DEVICE, Doors, Parrot, shake, tiny_guide
from trl import GRPOConfig, GRPOTrainer
from updates import arbitrary_reward, gradient, play, play_groups, settings

from mempi.models.tokens import pad
from mempi.objective.rewards import outcome_minus_length
from mempi.rollout.gym.loop import gym_scheduler
from mempi_train.algorithms.base import make_algorithm
from mempi_train.rl.metrics import group_metrics
from mempi_train.rl.update import Updater
from mempi_train.rl.validation import at_best_threshold


@pytest.mark.parametrize("off_policy", [False, True])
def test_the_coupled_gradient_is_trls(off_policy):
    algo = settings("algo=grpo_coupled", "algo.kl_weight=0.1", "algo.group_size=4", "algo.micro_batch_tokens=30")
    guide = tiny_guide(lora=False)
    updater = Updater(guide, algo)
    guide.save_pretrained("start")
    groups = play(shake(guide, 0.005), algo, decide=lambda _: [True] * 4)
    if off_policy:
        shake(guide, 0.01)
    branches = [(group, branch) for group in groups for branch in group.branches]

    trainer = GRPOTrainer(
        "start",
        lambda completions, **_: [0.0] * len(completions),
        GRPOConfig(
            "trl",
            beta=0.1,
            epsilon=algo.clip,
            loss_type="dapo",
            use_bias_correction_kl=False,
            num_generations=4,
            per_device_train_batch_size=len(branches),
            bf16=False,
            activation_checkpointing=False,
            use_cpu=DEVICE == "cpu",
            report_to="none",
        ),
        Dataset.from_list([{"prompt": "unused"}] * len(groups)),
    )
    trainer.model.load_state_dict(copy.deepcopy(guide.backbone.state_dict()))
    prompt_ids, prompt_mask = pad([group.prompt for group, _ in branches], guide.backbone.device, left=True)
    ids, mask = pad([branch.ids for _, branch in branches], guide.backbone.device)
    rewards = torch.tensor([group.rewards for group in groups], device=DEVICE)
    old = [torch.tensor(branch.sample.log_probs, device=DEVICE) for _, branch in branches]
    with torch.no_grad():
        whole = torch.cat([prompt_ids, ids], 1), torch.cat([prompt_mask, mask], 1)
        reference = trainer._get_per_token_logps_and_entropies(trainer.ref_model, *whole, ids.shape[1])[0]
    batch = {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_mask,
        "completion_ids": ids,
        "completion_mask": mask,
        "advantages": (rewards - rewards.mean(1, keepdim=True)).flatten(),
        "old_per_token_logps": torch.nn.utils.rnn.pad_sequence(old, batch_first=True),
        "ref_per_token_logps": reference,
        "num_items_in_batch": mask.sum().float(),
    }
    trainer.compute_loss(trainer.model.eval(), batch).backward()

    measured = updater.backward(groups)
    assert measured["kl"] > 0 and (measured["clip_share"] > 0) == off_policy
    ours, theirs = ({name: w.grad for name, w in m.named_parameters()} for m in (guide.backbone, trainer.model))
    assert max(grad.abs().max() for grad in theirs.values()) > 1e-2
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("algo", ["grpo", "ppo", "grpo_coupled"])
def test_the_gradient_ignores_micro_batches_and_order(algo):
    options = [f"algo={algo}", "algo.kl_weight=0.1", "algo.detach_decision=false", "algo.group_size=3"]
    options += {"grpo": ["algo.decision=policy"], "ppo": ["algo.gate=false", "algo.fit_decision=false"]}.get(algo, [])
    guide = tiny_guide()
    whole, cut = (Updater(guide, settings(*options, f"algo.micro_batch_tokens={size}")) for size in (9999, 1))
    groups = play(shake(guide), whole.config)
    expected = gradient(whole, groups)
    assert expected["head.weight"].any() and len(expected) > 2
    torch.testing.assert_close(gradient(cut, groups[::-1]), expected, atol=1e-6, rtol=1e-3)


def test_kl_starts_at_zero_from_a_trained_adapter_and_the_sampler_keeps_up():
    guide, algo = shake(tiny_guide()), settings("algo.kl_weight=0.1", "algo.learning_rate=1e-2", "algo.passes=1")
    updater = Updater(guide, algo)
    first, second = (updater.update(play(guide, algo)) for _ in range(2))
    assert first["kl"] == pytest.approx(0, abs=1e-9) and second["kl"] > 1e-3
    assert max(first["log_prob_gap"], second["log_prob_gap"]) < 1e-5


def test_the_loss_sees_the_sampled_ids_not_the_decoded_text():
    guide, algo = tiny_guide(), settings()
    groups = play(guide, algo)
    samples = [branch.sample for group in groups for branch in group.branches if branch.sample]
    assert any(guide.tokenizer(each.text).input_ids != list(each.ids[: each.length]) for each in samples)
    assert Updater(guide, algo).backward(groups)["log_prob_gap"] < 1e-5
    assert group_metrics(groups)["cut_off_share"] > 0.5


@pytest.mark.parametrize("size", [1, 3])
def test_equal_rewards_give_a_zero_gradient_and_are_counted(size):
    guide = tiny_guide()
    algo = settings("algo=grpo_coupled", f"algo.group_size={size}", "algo.advantage.scale=true")
    groups = play(guide, algo, reward=lambda *_: 1.0)
    assert all(grad.abs().max() < 1e-7 for grad in gradient(Updater(guide, algo), groups).values())
    assert group_metrics(groups)["equal_reward_share"] == 1


def test_a_step_in_which_nothing_speaks_trains_the_decision_alone():
    guide, algo = tiny_guide(), settings("algo=ppo", "algo.fit_decision=false")
    found = gradient(Updater(guide, algo), play(guide, algo, decide=lambda _: [False]))
    assert [name for name, grad in found.items() if grad.any()] == ["head.weight", "head.bias"]


def test_a_gated_hint_keeps_its_kl_term():
    guide, algo = tiny_guide(), settings("algo.kl_weight=0.1")
    updater = Updater(guide, algo)
    groups = play(shake(guide), algo, reward=lambda episode, _: arbitrary_reward(episode, 0) if episode.hint else 5.0)
    assert not any(a for group in groups for branch in group.branches for a in branch.content_advantages)
    assert any(grad.any() for grad in gradient(updater, groups).values())


def test_ppo_gates_on_the_critic_and_keeps_trying_both_decisions():
    guide, algo = tiny_guide(), settings("algo=ppo", "algo.group_size=1", "algo.decision_floor=0.1")
    ppo = make_algorithm(algo, guide.head)
    rng = random.Random(0)
    for probability, expected in ((0.0, 100), (1.0, 900)):
        assert sum(ppo.decide(probability, rng)[0] for _ in range(1000)) == pytest.approx(expected, abs=30)

    groups = play(guide, algo, reward=lambda *_: 0.0, decide=lambda _: [True])
    for speak_value, taught in ((0.8, True), (0.1, False)):
        for name, value in (("abstain", 0.2), ("speak", speak_value), ("token", speak_value)):
            ppo.fits[name].head.bias.data.fill_(value)
        (failed,) = ppo.advantages(groups)[0].branches
        assert failed.decision_advantage == pytest.approx(-(0.2 + speak_value) / 2)
        assert failed.content_advantages[-1] == pytest.approx(-0.8 if taught else 0)


def test_a_fault_is_left_out_and_never_a_reward():
    class Fragile(Parrot):
        def act(self, turns):
            if turns[0].task.id == "0 locked" and not turns[0].hint:
                raise TimeoutError
            return super().act(turns)

    guide, scheduler = tiny_guide(), gym_scheduler(Doors(), Fragile(), batch_size=1)
    contexts = scheduler.contexts(["0 locked", "1 locked"])
    groups = play_groups(guide, scheduler, contexts, lambda _: [False, True], outcome_minus_length, 1.0, 0)
    assert [group.spoke for group in groups] == [[True], [False, True]]
    assert make_algorithm(settings(), guide.head).advantages(groups) == groups[1:]


def test_validation_moves_the_threshold_only_for_a_gain():
    guide, scheduler = tiny_guide(), gym_scheduler(Doors(), Parrot())

    def validate(task, reward):
        groups = play_groups(guide, scheduler, scheduler.contexts([task]), lambda _: [False, True], reward, 0.0, 0)
        return at_best_threshold(groups, reward, None, hint_price=0.0)

    found = validate("8 open", outcome_minus_length)
    assert (found.threshold, found.success, found.success_speak, found.speak_rate) == (0.6, 1, 0, 0)
    assert validate("8 locked", lambda *_: 0.0).threshold == 0.5


def test_hints_that_all_fail_become_more_varied_and_hints_that_work_do_not():
    guide, algo = tiny_guide(), settings("algo.entropy_weight=0.2", "algo.kl_weight=0", "algo.learning_rate=1e-3")
    updater, groups = Updater(guide, algo), play(guide, algo, reward=lambda *_: 0.0, tasks=["0 locked"])
    first, second = (updater.update(groups)["entropy"] for _ in range(2))
    assert second > first
    for branch in groups[0].branches:
        branch.episode = replace(branch.episode, outcome="success")
    assert not any(grad.any() for grad in gradient(updater, groups).values())
