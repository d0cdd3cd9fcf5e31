"""Success against episodes paid."""

import json
from pathlib import Path

import pytest
from helpers import DOORS, config, evaluated, read_jsonl

from mempi import Guidance, read_episodes
from mempi_eval.learning import guide_validations, learning_points
from mempi_eval.merging import merge_runs
from mempi_eval.report.learning_chart import learning_charts
from mempi_train.launching import run_training

STORED = Path(__file__).parents[1] / "stored"


class Validates:
    """Validates before and after it trains, and in between checks one validation task alone."""

    needs_bank = False
    knows = False

    def fit(self, bank, play):
        play(self, "validation")
        play(self, "train")
        self.knows = True
        play.on(self, play.contexts("validation")[:1])
        contexts = play.contexts("validation")
        hints = [guidance.text for guidance in self.advise(contexts)]
        play.hinted(list(zip(contexts, hints, strict=True)))

    def advise(self, contexts):
        return [Guidance("x" if self.knows and "locked" in context.task.id else None) for context in contexts]


@pytest.mark.draws
def test_a_memory_that_validates_gets_a_curve_apart_from_its_test_point(monkeypatch):
    monkeypatch.setattr("helpers.Validates", Validates, raising=False)
    monkeypatch.setattr("mempi_eval.report.page.charts", lambda *_: {})
    rows = evaluated(*DOORS, "memories=[a]", "+memory.a._target_=helpers.Validates")["results"]
    points = [(point["measured_in"], point["episodes_paid"], point["success"]) for point in learning_points(rows)]
    assert points == [("validation", 2, 0.5), ("validation", 19, 1.0), ("comparison", 19, 1.0)]
    html = Path("out/report.html").read_text()
    assert "Validation tasks, while learning" in html and "Test split, at the end" in html


def test_there_is_no_figure_where_nothing_was_paid_for():
    assert not learning_charts([{"memory": "none", "total_fit_episodes": 0}], "test")


def test_both_stages_have_their_points():
    options = "experiment=smoke", "output_dir=run", "memories=[distilled,mempi]", "distill.search=true"
    run_training(config(*options))
    stage_one, stage_two = json.loads(Path("run/results.json").read_text())["results"]
    purposes = [row.purpose for row in read_episodes("run")]
    metrics = read_jsonl("run/metrics.jsonl")
    for row, stage in ((stage_one, "distill_search"), (stage_two, "validation")):
        logged = [line["success"] for line in metrics if line["stage"] == stage]
        assert [point["success"] for point in row["validations"]] == logged and len(logged) > 1
        assert row["validations"][-1]["episodes_paid"] == row["total_fit_episodes"]
    assert stage_one["total_fit_episodes"] == purposes.count("collection") + purposes.count("distill_search")


def test_a_run_of_an_earlier_release_has_its_points():
    (stage_one,) = guide_validations(STORED / "run-4/distilled", 0, 2)
    first, *_, last = guide_validations(STORED / "run-4/guide", 0, 2)
    assert 0 < stage_one["episodes_paid"] == first["episodes_paid"] < last["episodes_paid"]


def test_merged_runs_keep_their_test_points():
    rows = merge_runs([STORED / "run-4"], Path("merged"), ["none"])["results"]
    assert [point["success"] for point in learning_points(rows)] == [row["success"] for row in rows]
