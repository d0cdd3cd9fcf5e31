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


def shares(rng, tasks, plays, base, gap, task_spread):
    """Each task has its own chance with each of two memories, and is played several times with both."""
    ease = rng.normal(size=(tasks, 1)) + rng.normal(size=(2, tasks, 1)) / 2
    centres = special.ndtri([base, base + gap])[:, None, None] * np.sqrt(1 + 1.25 * task_spread**2)
    return rng.binomial(plays, special.ndtr(centres + task_spread * ease)) / plays


@pytest.mark.parametrize(
    ("tasks", "plays", "base", "gap", "task_spread"),
    [(20, 10, 0.4, 0.2, 1), (20, 10, 0.5, 0.1, 4), (60, 5, 0.3, 0.1, 1), (160, 3, 0.05, 0.03, 1), (160, 10, 0.4, 0, 1)],
)
def test_further_plays_narrow_the_intervals_which_still_cover_the_truth(tasks, plays, base, gap, task_spread):
    rng = np.random.default_rng(0)
    covered, widths, findings = [], {plays: [], 1: []}, []
    for count in [plays] * 1000 + [1] * 100:
        first, second = shares(rng, tasks, count, base, gap, task_spread)
        rate, difference = intervals.rate(second), intervals.difference(second - first)
        widths[count].append([rate.high - rate.low, difference.high - difference.low])
        if count == plays:
            covered.append([rate.low <= base + gap <= rate.high, difference.low <= gap <= difference.high])
            findings.append(difference.p < 0.05)
    assert all(0.935 <= share <= 0.99 for share in np.mean(covered, 0))
    assert all(np.mean(widths[plays], 0) < 0.97 * np.mean(widths[1], 0))
    assert gap or np.mean(findings) < 0.06


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=8))
def test_the_p_of_shares_counts_every_choice_of_signs(fifths):
    sums = [abs(np.dot(signs, fifths)) for signs in itertools.product((-1, 1), repeat=len(fifths))]
    as_far = np.mean(np.array(sums) >= abs(sum(fifths)))
    assert intervals.difference(np.array(fifths)[:, None] / 5).p == pytest.approx(as_far)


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
