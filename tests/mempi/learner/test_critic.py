"""The critic, on rewards whose true values are known."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mempi.learner import critic as critic_module
from mempi.learner.critic import Critic
from mempi.learner.evidence import Evidence, Situation, Tally
from mempi.learner.kernel import Kernel

TOOLS = {"late": "reship", "broken": "replace", "doubled": "refund"}
HINTS = [f"Call {tool}." for tool in TOOLS.values()]


def order(number, trouble):
    return Situation(str(number), f"Order {number} is {trouble}.", "")


def desk(episodes, seed=0, scale=1.0, shift=0.0):
    """Each task is played once. The right tool wins nine times in ten, and any other choice two."""
    rng = random.Random(seed)
    evidence = Evidence()
    for number in range(episodes):
        trouble, hint = rng.choice(list(TOOLS)), rng.choice([None, *HINTS])
        won = rng.random() < (0.9 if hint and TOOLS[trouble] in hint else 0.2)
        evidence.add_played(order(number, trouble), hint, shift + scale * won)
    return evidence


def values_on_new_tasks(critic):
    return torch.stack([belief.mean for belief in critic.beliefs([(order("new", t), HINTS) for t in TOOLS])])


def test_it_values_hints_on_tasks_that_were_never_played():
    values = values_on_new_tasks(Critic(desk(400)))
    torch.testing.assert_close(values, 0.2 + 0.7 * torch.eye(3).double(), atol=0.2, rtol=0)


def test_several_blocks_agree_with_one_exact_fit(monkeypatch):
    exact = values_on_new_tasks(Critic(desk(400)))
    monkeypatch.setattr(critic_module, "BLOCK_SIZE", 100)
    torch.testing.assert_close(values_on_new_tasks(Critic(desk(400))), exact, atol=0.1, rtol=0)


def test_the_scale_of_the_rewards_does_not_matter():
    scaled = values_on_new_tasks(Critic(desk(100, scale=600.0, shift=-500.0)))
    torch.testing.assert_close((scaled + 500) / 600, values_on_new_tasks(Critic(desk(100))))


def test_more_episodes_leave_less_doubt():
    few, many = (Critic(desk(count)).beliefs([(order("new", "late"), HINTS)])[0] for count in (12, 400))
    assert many.covariance.trace() < few.covariance.trace() / 2


def test_where_nothing_carries_over_each_task_goes_by_its_own_episodes():
    rng = random.Random(0)
    right = {order(number, rng.choice(list(TOOLS))): rng.choice(HINTS) for number in range(60)}
    evidence = Evidence()
    for situation, right_hint in right.items():
        for hint in HINTS * 2:
            evidence.add_played(situation, hint, float(hint == right_hint))
    beliefs = Critic(evidence).beliefs([(situation, HINTS) for situation in right])
    assert [HINTS[belief.mean.argmax()] for belief in beliefs] == list(right.values())


@pytest.mark.parametrize("is_reliable", [True, False])
def test_a_hinter_is_trusted_as_far_as_its_hints_come_true(is_reliable):
    evidence = desk(60)
    rng = random.Random(1)
    for number in range(1000, 1150):
        trouble = rng.choice(list(TOOLS))
        wrong = [hint for hint in HINTS if TOOLS[trouble] not in hint]
        evidence.add_hindsight(order(number, trouble), f"Call {TOOLS[trouble]}." if is_reliable else wrong[0], 1.0)
    critic = Critic(evidence)
    assert (critic.hindsight_weight >= 0.25) == is_reliable


@pytest.mark.parametrize("rewards", [[], [0.0], [1.0, 1.0]])
def test_it_has_a_belief_before_rewards_differ(rewards):
    evidence = Evidence()
    for number, reward in enumerate(rewards):
        evidence.add_played(order(number, "late"), None, reward)
    (belief,) = Critic(evidence).beliefs([(order(9, "wet"), [None, "Go.", "…", "向左走"])])
    assert belief.draw(3, torch.Generator().manual_seed(0)).isfinite().all()


TEXT = st.text(st.sampled_from("ab 1.,é左"), max_size=8)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXT, st.none() | TEXT.filter(bool)), min_size=1, max_size=8))
def test_the_kernel_is_a_covariance_for_any_text(texts):
    choices = [(Situation("", goal, ""), hint) for goal, hint in texts]
    covariance = Kernel(choices[::2])(choices, choices)
    torch.testing.assert_close(covariance, covariance.T)
    assert torch.linalg.eigvalsh(covariance).min() > -1e-9


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(0.1, 3)), min_size=1, max_size=8))
def test_a_tally_has_the_weighted_mean_and_scatter(pairs):
    tally = Tally()
    for reward, weight in pairs:
        tally.add(reward, weight)
    mean = sum(reward * weight for reward, weight in pairs) / sum(weight for _, weight in pairs)
    assert tally.mean == pytest.approx(mean, abs=1e-9)
    assert tally.scatter == pytest.approx(sum(weight * (reward - mean) ** 2 for reward, weight in pairs), abs=1e-6)
