import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mempi import Episode, Task
from mempi.objective.advantages import coupled, decoupled, gae, silence_gain
from mempi.objective.linear_fit import fit_logistic, fit_ridge
from mempi.objective.losses import clipped_surrogate, kl_estimate
from mempi.objective.rewards import outcome_minus_length

FORCED = [False, True, True, True]
groups = st.lists(st.floats(-1, 1), min_size=2, max_size=8)


@pytest.mark.parametrize(
    ("rewards", "delta", "content"),
    [
        ([0, 0.95, -0.10, 0.95], -0.60, [0.35, -0.70, 0.35]),
        ([1, 0.90, 0.95, -0.05], 0.40, [0, 0, 0]),
        ([0, -0.05, -0.05, -0.05], 0.05, [0, 0, 0]),
    ],
)
def test_worked_examples(rewards, delta, content):
    found = decoupled(rewards, FORCED)
    assert silence_gain(rewards, FORCED) == pytest.approx(delta)
    assert found.decision == pytest.approx([delta, -delta, -delta, -delta])
    assert found.content[1:] == pytest.approx(content)


def test_without_the_gate_content_is_trained_where_silence_won():
    assert decoupled([1, 0.90, 0.95, -0.05], FORCED, gate=False).content[1:] == pytest.approx([0.30, 0.35, -0.65])


@given(groups, st.floats(-1, 1))
def test_advantages_are_centred_and_ignore_a_shift(rewards, shift):
    spoke, shifted = [index > 0 for index in range(len(rewards))], [reward + shift for reward in rewards]
    for found, moved in (
        (decoupled(rewards, spoke, gate=False), decoupled(shifted, spoke, gate=False)),
        (coupled(rewards, spoke), coupled(shifted, spoke)),
    ):
        assert sum(found.content) == pytest.approx(0, abs=1e-9)
        assert [*found.decision, *found.content] == pytest.approx([*moved.decision, *moved.content], abs=1e-9)


@pytest.mark.parametrize("rewards", [[1.0], [0.5, 0.5, 0.5]])
def test_scaling_a_group_without_spread_gives_zero(rewards):
    assert coupled(rewards, [True] * len(rewards), scale=True).content == [0] * len(rewards)


@given(st.floats(-1, 1), groups)
def test_gae_runs_from_one_step_errors_to_the_whole_return(reward, values):
    assert gae(reward, values, 1.0) == pytest.approx([reward - value for value in values], abs=1e-9)
    assert gae(reward, values, 0.0) == pytest.approx(
        [b - a for a, b in zip(values, [*values[1:], reward], strict=True)]
    )


def test_reward():
    won, halfway = (
        Episode(Task("t", ""), "", (), outcome, score) for outcome, score in (("success", 1), ("failure", 0.5))
    )
    assert outcome_minus_length(won, 0.5, length_weight=0.1) == pytest.approx(0.95)
    assert outcome_minus_length(halfway, 1.0, length_weight=0.1) == pytest.approx(-0.1)
    assert outcome_minus_length(halfway, 1.0, length_weight=0, partial_credit=0.5) == 0.25


def test_the_clip_stops_only_moves_that_already_went_too_far():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss, clipped = clipped_surrogate(log_probs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), 0.2)
    loss.sum().backward()
    assert clipped.tolist() == [True, False, False, True]
    assert log_probs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0])


@given(st.lists(st.tuples(st.floats(-4, 4), st.floats(-4, 4)), min_size=2, max_size=6))
def test_the_kl_estimate_is_unbiased(logits):
    policy, reference = torch.tensor(logits, dtype=torch.float64).log_softmax(0).T
    exact = (policy.exp() * (policy - reference)).sum()
    assert (policy.exp() * kl_estimate(policy, reference)).sum().item() == pytest.approx(exact.item(), abs=1e-9)


@pytest.mark.parametrize("rows", [5, 60])
def test_linear_fits_reach_their_optimum(rows):
    torch.manual_seed(0)
    x, y, w = torch.randn(rows, 12), torch.arange(rows) % 2 == 0, torch.rand(rows)
    weight, bias = fit_ridge(x, y, 2.0)
    assert (x.T @ (x @ weight + bias - y.float()) + 2.0 * weight).abs().max() < 1e-4
    weight, bias = fit_logistic(x, y, w, 2.0)
    assert (x.T @ (w * ((x @ weight + bias).sigmoid() - y.float())) + 2.0 * weight).abs().max() < 1e-4


def test_a_logistic_fit_stays_finite_without_contrast_or_weight():
    x = torch.randn(4, 3)
    assert 0 < fit_logistic(x, torch.ones(4), torch.ones(4), 10.0)[1] < math.inf
    assert fit_logistic(x, torch.ones(4), torch.zeros(4), 10.0)[1] == 0
