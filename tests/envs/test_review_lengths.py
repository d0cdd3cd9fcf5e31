"""Advisor Models' review lengths."""

import json
from collections import Counter
from pathlib import Path

import pytest
from helpers import evaluated
from hypothesis import given
from hypothesis import strategies as st

from mempi import MempiError
from mempi_envs.writing.review_lengths import ReviewLengths, length_score


def suite_of(length, **more):
    record = {"original_question": "Review the film Up.", "person": "Ida", "reward_spec": {"length": length}, **more}
    Path("reviews.jsonl").write_text(json.dumps(record))
    return ReviewLengths("reviews.jsonl")


def play(suite, reply):
    env = suite.make_env()
    start, _ = env.reset()
    end, score, _, _, info = env.step(reply)
    return score, info.pop("success"), (start, end, info)


def test_the_authors_files_are_split_as_theirs_are(data):
    folder = data / "advisor_reviews"
    suite = ReviewLengths(str(folder))
    assert len(suite.task_ids("train")) + len(suite.task_ids("validation")) == 450
    assert sorted(Counter(map(suite.kind, suite.task_ids("test"))).values()) == [10] * 5
    options = "env=review_lengths", f"env.data_dir={folder}"
    assert evaluated(*options, "agent=reference")["results"][0]["score"] == 1


@pytest.mark.parametrize(("words", "score", "success"), [(0, 0.5, False), (15, 0.8, True), (26, 1 / 1.3, False)])
def test_a_review_is_scored_by_its_words(words, score, success):
    assert play(suite_of(20), "fine\n\t" * words)[:2] == (pytest.approx(score), success)


def test_an_episode_shows_the_reader_and_nothing_of_the_wanted_length():
    short, long = (play(suite_of(length), "one two three")[2] for length in (3, 700))
    assert short == long and "Ida" in short[0]["goal"]


@pytest.mark.parametrize("spec", [{"length": 20.0}, '{"length": 20}', "{'length': 20}"])
def test_a_converted_file_reads_alike(spec):
    assert play(suite_of(None, reward_spec=spec), "word " * 20)[0] == 1


@pytest.mark.parametrize("length", [0, -5, 2.5, "many", None, True, 10**6, float("nan"), float("inf")])
def test_a_wrong_length_is_refused(length):
    with pytest.raises(MempiError, match=r"reviews\.jsonl, line 1: .*length must be a whole number"):
        suite_of(length)


@given(st.integers(0, 10_000), st.integers(1, 5000))
def test_the_score_is_the_authors(words, wanted):
    assert length_score(words, wanted) == pytest.approx(1 / (1 + abs(words - wanted) / wanted))
