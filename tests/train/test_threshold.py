import random

import pytest
import torch

from mempi import Context, Episode, Task
from mempi.guide.sampling import Sample
from mempi_train import Branch, Group
from mempi_train.rl.threshold import best_threshold, trials_of

HINT = Sample((1,), (0.0,), "x", False, torch.empty(0))


def success(episode, length_share):
    return float(episode.success)


def group(speak_probability, wins_bare, wins_hinted):
    task = Task("t", "goal")
    episodes = [Episode(task, "", (), "success" if won else "failure") for won in (wins_bare, wins_hinted)]
    branches = [Branch(None, episodes[0], wins_bare), Branch(HINT, episodes[1], wins_hinted - 0.1, length_share=0.4)]
    return Group(Context(task, ""), (), torch.empty(0), speak_probability, branches)


def doubted(helped, harmed, alike):
    """Tasks on which the decision head leans to silence."""
    return [group(0.35, 0, 1)] * helped + [group(0.35, 1, 0)] * harmed + [group(0.35, 1, 1)] * alike


@pytest.mark.parametrize(
    ("validation", "training", "is_silent"),
    [
        (doubted(5, 7, 20), [], False),  # a lead of two tasks
        (doubted(6, 6, 20), [], False),
        (doubted(0, 3, 29), doubted(30, 10, 40), False),
        (doubted(2, 12, 18), [], True),
        (doubted(0, 1, 31), doubted(4, 0, 76), True),  # training leans to the hints, and not clearly
        (doubted(0, 4, 28), doubted(90, 0, 10), False),
        (doubted(0, 8, 24), doubted(90, 0, 10), True),  # hints that help in training harm on new tasks
        (doubted(5, 7, 20), doubted(10, 30, 40), True),
        (doubted(0, 0, 32), [], True),  # hints change nothing, so silence saves their tokens
        (doubted(7, 5, 20), doubted(10, 30, 40), False),  # validation has the last word
    ],
)
def test_silence_needs_evidence(validation, training, is_silent):
    assert (best_threshold(validation, trials_of(training, success, 0.0), success, hint_price=0.0) > 0.35) == is_silent


def test_a_price_on_hints_buys_silence():
    assert best_threshold(doubted(6, 6, 20), [], success, hint_price=0.5) > 0.35


def test_a_noisy_validation_seldom_silences_hints_that_help():
    rng = random.Random(0)

    def validation():
        return [group(0.5, rng.random() < 0.45, rng.random() < 0.55) for _ in range(33)]

    # The plain best of the two would be silence about one time in four.
    assert sum(best_threshold(validation(), [], success, 0.0) > 0.5 for _ in range(400)) < 0.07 * 400
