"""Tasks that are graded by degrees are judged, and their baselines tuned, by the score."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mempi import Guidance, RolloutResult, Task
from mempi_eval import evaluate, intervals
from mempi_eval.verdict import verdict

TASKS = {split: [Task(f"{split}{n}", f"{split} {n}") for n in range(8)] for split in ("train", "validation", "test")}


class Says:
    def __init__(self, word: str = ""):
        self.word = word

    def advise(self, contexts):
        return [Guidance(self.word) for _ in contexts]


def by_letters(task, hint):
    return RolloutResult(score=len(hint or "") / 10 + int(task.goal[-1]) * len(hint or "") / 1000)


def judged(successes, **scores):
    rows = [{"memory": name, "servable": name == "retrieval"} for name in scores]
    columns = {name: np.array(own, float)[:, None] for name, own in scores.items()}
    return verdict(rows, {name: successes(own).astype(float) for name, own in columns.items()}, scores=columns)


@pytest.mark.parametrize("always", [False, True])
def test_where_success_never_differs_the_score_decides(always):
    scores = {"none": [10, 30, 20], "distilled": [11, 28, 21], "mempi": [51, 69, 63], "retrieval": [91, 110, 99]}
    stage_two, stage_one, baseline = judged(lambda own: np.full(own.shape, always), **scores)
    assert stage_two.startswith("Stage 2 beat Stage 1: score 61.000 against 20.000 on 3 tasks")
    assert stage_one.startswith("Stage 1 was not shown to beat no memory: score")
    assert baseline.startswith("The baseline retrieval beat Stage 2: score")


def test_a_graded_score_stands_beside_success():
    stage_two, _ = judged(lambda own: own > 0.8, none=[0, 0, 0], distilled=[0.1, 0.2, 0.4], mempi=[0.6, 0.7, 0.9])
    assert stage_two.startswith("Stage 2 was not shown to beat Stage 1: success")
    assert "By score, it beat Stage 1: score 0.733 against 0.233" in stage_two


def test_partial_credit_alone_adds_no_sentence():
    assert "score" not in judged(lambda own: own == 1, none=[0, 0], distilled=[0, 0.5], mempi=[1, 0.5])[0]


def test_a_comparison_tunes_and_judges_by_the_score(monkeypatch):
    monkeypatch.setattr("helpers.Says", Says, raising=False)
    options = ["+memory.a._target_=helpers.Says", "+memory.a.word=[x,xxx,xx]", "memories=[none,a,distilled]"]
    done = evaluate(
        by_letters, TASKS, output_dir="out", memories={"distilled": Says("x")}, overrides=[*options, "tokenizer=tiny"]
    )
    assert done.results["a"]["settings"] == {"word": "xxx"}
    for folder in (done.folder, evaluate(output_dir="merged", overrides=["merge=[out]"]).folder):
        assert "Stage 1 beat no memory: score" in (folder / "table.md").read_text()


@given(st.lists(st.integers(-500, 500), min_size=2, max_size=30).filter(lambda scores: len(set(scores)) > 1))
def test_a_scores_interval_is_students(scores):
    test = stats.ttest_1samp(scores, 0)
    found = intervals.mean_score(np.array(scores, float)[:, None])
    assert found[1:] == pytest.approx((*test.confidence_interval(), test.pvalue), abs=1e-8)
