"""Success against the episodes that a method had paid for by then: its validations, and its result in the table."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mempi.episodes.records import STAGE_ONE_SEARCH, VALIDATION
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi.runtime.run_episodes import table_of
from mempi.runtime.training_record import EXPORTED, STAGE_ONE, TrainingRecord, episodes_paid
from mempi_eval.results import Row

COMPARED = "comparison"  # a point that is a row of the table, and no validation


def own_validations(total_episodes: int, facts: Mapping[str, Any]) -> list[Row]:
    """Those of a memory's `fit`, each with what its bank and its guide had cost before."""
    inherited = total_episodes - facts.get("fit_episodes", 0)
    return [_point(inherited + episodes, success) for episodes, success in facts.get("fit_validations", ())]


def guide_validations(guide: Path, total_episodes: int, validation_tasks: int) -> list[Row]:
    """Those of the stage that trained the guide in that folder. There are none if it has left its run."""
    if not TrainingRecord.read(guide.parent):
        return []
    lines = list(MetricsLog(guide.parent / METRICS).read())
    steps = [line for line in lines if line["stage"] == VALIDATION]
    if any("episodes_paid" not in line for line in steps):  # an earlier release's
        table = table_of(guide.parent, validation_tasks)
        steps = [{**line, "episodes_paid": episodes_paid(table, line["step"], line["step"])} for line in steps]
    if guide.name == EXPORTED:
        return [_point(line["episodes_paid"], line["success"]) for line in steps]
    if guide.name != STAGE_ONE:
        return []
    if recipes := [line for line in lines if line["stage"] == STAGE_ONE_SEARCH]:
        return _searched(recipes, total_episodes)
    # Step 0 validates the Stage 1 guide, which always speaks.
    return [_point(line["episodes_paid"], line["success_speak"]) for line in steps if line["step"] == 0]


def learning_points(rows: Sequence[Row]) -> Iterator[Row]:
    """Every validation and every row whose cost is known. There are none unless some row has paid for episodes."""
    if not any(row.get("total_fit_episodes") for row in rows):
        return
    for row in rows:
        names: Row = {key: row[key] for key in ("suite", "memory") if key in row}
        best = 0.0
        for point in row.get("validations", ()):
            best = max(best, point["success"])
            yield {**names, "measured_in": VALIDATION, **point, "best_so_far": best}
        if row.get("total_fit_episodes") is not None:
            low, high = row["interval"]
            point = _point(row["total_fit_episodes"], row["success"])
            yield {**names, "measured_in": COMPARED, **point, "success_low": low, "success_high": high}


def _searched(recipes: Sequence[Row], total_episodes: int) -> list[Row]:
    paid = total_episodes - sum(recipe["episodes"] for recipe in recipes)
    points = []
    for recipe in recipes:
        paid += recipe["episodes"]
        points.append(_point(paid, recipe["success"]))
    return points


def _point(episodes: float, success: float) -> Row:
    return {"episodes_paid": episodes, "success": success}
