"""The default reward, on any scale of scores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mempi.objective.rewards import outcome_minus_length
from mempi.objective.score_scale import ScoreScales
from mempi.types import Episode, Task

SCORES = st.floats(-1e9, 1e9)
SHARES = st.floats(0, 1)
OUTCOMES = st.lists(st.tuples(st.booleans(), SCORES), min_size=1, max_size=6)


def episode(won, score, task_id="t"):
    return Episode(Task(task_id, ""), "", (), "success" if won else "failure", score)


def reward_after(seen, length_weight=0.25):
    scales = ScoreScales()
    if seen:
        scales.observe([episode(*each) for each in seen])
    return lambda won, score, share=0.0: outcome_minus_length(episode(won, score), share, length_weight, 1.0, scales)


@given(st.none() | OUTCOMES, SCORES, SCORES, SHARES, SHARES, st.floats(0, 0.95))
def test_a_success_outranks_a_failure_whatever_the_scores_and_lengths(seen, won, lost, long, short, weight):
    reward = reward_after(seen, weight)
    assert reward(True, won, long) > reward(False, lost, short) > -3


@given(OUTCOMES, st.booleans(), SCORES, SCORES, SHARES)
def test_a_higher_score_never_earns_less_and_a_hint_always_costs_the_same(seen, won, first, second, share):
    reward = reward_after(seen)
    assert reward(won, min(first, second)) <= reward(won, max(first, second))
    assert reward(won, first) - reward(won, first, share) == pytest.approx(0.25 * share, abs=1e-9)


@given(st.sampled_from([1e-3, 1, 7, 1e4]), st.sampled_from([-500, -20, 2, 1000]), st.booleans())
def test_graded_scores_alone_teach_the_same_on_every_scale(unit, offset, won):
    scores = [offset + unit * step for step in range(4)]
    reward = reward_after([(won, score) for score in scores[:3]])
    low, middle, high, beyond = (reward(won, score) for score in scores)
    assert middle - low == pytest.approx(0.5 if won else 0.25) and beyond > high > middle


def test_scores_from_zero_to_one_are_taken_as_they_are():
    reward = reward_after([(False, 0.0), (False, 0.5), (True, 1.0)])
    assert [reward(False, 0), reward(False, 0.5), reward(True, 1), reward(True, 1, 1)] == [0, 0.5, 1, 0.75]


def test_each_suite_of_a_mixture_has_its_own_scale_and_keeps_it():
    scales = ScoreScales(lambda task_id: task_id)
    scales.observe([episode(won, top * won, name) for name, top in (("a", 1), ("b", 100)) for won in (0, 1)])
    resumed = ScoreScales(lambda task_id: task_id)
    resumed.load(scales.state())
    assert [resumed.of(episode(0, 0, name)).share(0.5) for name in "ab"] == [0.5, 0.005]


@pytest.mark.parametrize("top", [1, 100])
def test_a_weak_start_does_not_flatten_later_progress(top):
    reward = reward_after([(False, 0), (False, 0.01 * top), (False, 0.4 * top), (False, 0.9 * top)])
    assert reward(False, 0.9 * top, 0.6) > reward(False, 0.4 * top, 0.2)
