import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from mempi_eval import intervals

ROUNDS = 3000


def simulate(rng, tasks, seeds, base, gap, seed_spread):
    """Tasks differ in difficulty and seeds in quality; the true rates are base and base + gap."""
    ease, luck = rng.normal(size=(tasks, 1)), rng.normal(size=(1, seeds)) * seed_spread
    without, helped = (ease + rng.normal(size=(tasks, seeds)) for _ in range(2))
    first = without / np.sqrt(2) < special.ndtri(base)
    second = (helped + luck) / np.sqrt(2 + seed_spread**2) < special.ndtri(base + gap)
    return first.astype(float), second.astype(float)


@pytest.mark.parametrize(
    ("tasks", "seeds", "base", "gap", "seed_spread"),
    [
        (160, 1, 0.36, 0.5, 0),
        (160, 1, 0.5, 0.0, 0),
        (60, 1, 0.3, 0.1, 0),
        (500, 1, 0.1, 0.03, 0),
        (160, 3, 0.4, 0.2, 0),
        (160, 3, 0.4, 0.2, 0.1),
        (100, 5, 0.4, 0.1, 0.2),
    ],
)
def test_the_intervals_cover_the_truth(tasks, seeds, base, gap, seed_spread):
    rng, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(ROUNDS):
        first, second = simulate(rng, tasks, seeds, base, gap, seed_spread)
        rate, difference = intervals.rate(second), intervals.difference(second - first)
        covered += rate.low <= base + gap <= rate.high, difference.low <= gap <= difference.high
    assert all(0.93 <= share <= 0.97 for share in covered / ROUNDS), covered / ROUNDS


def test_among_many_equal_memories_a_finding_is_rare():
    rng, raw, corrected = np.random.default_rng(0), 0, 0
    for _ in range(400):
        outcomes = (rng.random((13, 160, 1)) < 0.4).astype(float)
        ps = [intervals.difference(each - outcomes[0]).p for each in outcomes[1:]]
        raw, corrected = raw + (min(ps) < 0.05), corrected + (min(intervals.holm(ps)) < 0.05)
    assert corrected <= 20 < raw


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 40))
def test_one_seed_agrees_with_scipy(helped, harmed, same):
    gains = np.array([1.0] * helped + [-1.0] * harmed + [0.0] * same)[:, None]
    found = intervals.difference(gains)
    assert found.p == pytest.approx(stats.binomtest(helped, helped + harmed).pvalue if helped + harmed else 1)
    assert found.low <= found.mean <= found.high
    wilson = stats.binomtest(helped, len(gains)).proportion_ci(method="wilson")
    assert intervals.rate((gains > 0).astype(float))[1:3] == pytest.approx((wilson.low, wilson.high), abs=1e-9)


def test_a_repeated_seed_adds_no_certainty():
    once = np.array([[1.0], [0], [0], [1], [1]])
    assert intervals.rate(np.tile(once, 3)) == intervals.rate(once)


def test_holm():
    assert intervals.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@given(st.lists(st.booleans(), min_size=2, max_size=7))
def test_pass_at_k_is_the_mean_over_every_draw(samples):
    assert intervals.pass_at([samples])["pass@2"] == pytest.approx(
        np.mean([any(pair) for pair in itertools.combinations(samples, 2)])
    )
