"""`report.html`. The template escapes all text, and its script shows episodes as text nodes only."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2

from mempi.formats.messages import Message, read_messages
from mempi.formats.messages.text_calls import call_text
from mempi.rollout.attempts import Trial
from mempi.utils.text import clipped, encodable
from mempi_eval import cells, tables
from mempi_eval.report.charts import charts, overlaid_curves
from mempi_eval.report.learning_chart import learning_charts
from mempi_eval.results import Row

MAX_TASKS = 300
MAX_STEPS = 30
MAX_CHARS = 600


def page(results: Mapping[str, Any], trials: Mapping[str, Sequence[Trial]], metrics: Sequence[Row]) -> str:
    """The report's HTML: tables, notes, charts, and a browser of episodes that puts the disputed tasks first."""
    rows = results["results"]
    variants = results.get("variants")
    template = jinja2.Environment(autoescape=True).from_string((files(__package__) / "page.html").read_text("utf-8"))
    text = template.render(
        title=tables.title(results),
        verdict=results.get("verdict", ()),
        settings=variants and cells.cells(variants["rows"], cells.SETTING_COLUMNS),
        pairs=variants and cells.pair_cells(variants["pairs"]),
        findings=variants and variants["findings"],
        curves=overlaid_curves(results.get("curves", {})),
        parts=cells.parts(rows),
        kinds=cells.kind_cells(rows),
        text_columns=cells.TEXT_COLUMNS,
        learning=learning_charts(rows, results["split"]),
        hints=cells.cells(results.get("hints", ()), cells.HINT_COLUMNS),
        notes=[*results["notes"], *cells.measure_lines(rows)],
        searches={row["memory"]: tried for row in rows if (tried := row.get("search"))},
        charts=charts(rows, trials, metrics),
        followed=_hints_over_training(metrics),
        episodes=_browsable(trials),
    )
    return encodable(text)


def _hints_over_training(metrics: Sequence[Row]) -> list[list[dict[str, Any]]]:
    """For each task that the validations followed, its sample at every validated step."""
    by_task: dict[str, list[dict[str, Any]]] = {}
    for line in metrics:
        for sample in line.get("samples", ()) if line["stage"] == "validation" else ():
            by_task.setdefault(sample["task_id"], []).append({**sample, "step": line["step"]})
    return list(by_task.values())


def _browsable(trials: Mapping[str, Sequence[Trial]]) -> dict[str, Any]:
    by_task = {name: {trial.episode.task.id: trial for trial in each} for name, each in trials.items()}
    tasks = {task_id: trial.episode.task.goal for each in by_task.values() for task_id, trial in each.items()}

    def all_agree(task_id: str) -> bool:
        return len({each[task_id].episode.outcome for each in by_task.values() if task_id in each}) == 1

    shown = sorted(tasks, key=all_agree)[:MAX_TASKS]
    return {
        "total": len(tasks),
        "tasks": [[task_id, _clip(tasks[task_id])] for task_id in shown],
        "memories": [[name, [_trial(each.get(task_id)) for task_id in shown]] for name, each in by_task.items()],
    }


def _trial(trial: Trial | None) -> dict[str, Any] | None:
    if trial is None:
        return None
    attempts = [
        {
            "hints": list(map(_clip, episode.hints)),
            "steps": [[_clip(step.action), _clip(step.result)] for step in episode.steps[:MAX_STEPS]]
            if not episode.messages
            else [],
            "messages": list(map(_message, read_messages(episode.messages[: 2 * MAX_STEPS]))),
            "tokens": episode.tokens,
            "ending": " ".join(filter(None, [episode.outcome, episode.feedback and f"({_clip(episode.feedback)})"])),
        }
        for episode in trial.attempts
    ]
    return {"outcome": trial.episode.outcome, "counted": trial.counted, "attempts": attempts}


def _message(message: Message) -> list[str]:
    said = [message.text, *map(call_text, message.calls), *(result.text for result in message.results)]
    return [message.role, _clip("\n".join(filter(None, said)))]


_clip = partial(clipped, limit=MAX_CHARS)
