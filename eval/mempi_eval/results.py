"""From episodes to `results.json` and the printed table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mempi.errors import require
from mempi.types import Episode

FORMAT = 1


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def summarise(
    played: Mapping[str, Sequence[Episode]],
    task_count: int,
    count_tokens: Callable[[str], int],
    kind_of: Callable[[str], str] | None,
) -> list[dict[str, Any]]:
    """A row for each memory, over the tasks that ended without a fault for all of them."""
    sound = {name: {episode.task.id for episode in each if not episode.fault} for name, each in played.items()}
    paired = set.intersection(*sound.values())
    require(paired, "no task was played without a fault by every memory")

    def measure(episodes: Sequence[Episode]) -> dict[str, Any]:
        return {
            "tasks": len(episodes),
            "success": mean(episode.success for episode in episodes),
            "speak_rate": mean(bool(episode.hints) for episode in episodes),
            "hint_tokens": mean(sum(map(count_tokens, episode.hints)) for episode in episodes),
        }

    rows = []
    for name, episodes in played.items():
        kept = [episode for episode in episodes if episode.task.id in paired]
        row = {"memory": name, **measure(kept), "faults": task_count - len(sound[name])}
        row["inadmissible_share"] = mean(not step.admissible for episode in kept for step in episode.steps)
        if kind_of:
            kinds = sorted({kind_of(task_id) for task_id in paired})
            row["by_kind"] = {kind: measure([e for e in kept if kind_of(e.task.id) == kind]) for kind in kinds}
        rows.append(row)
    return rows


def print_table(results: Mapping[str, Any]) -> None:
    rows = results["results"]
    table = Table(title=Text(f"{results['env']}, {results['split']} split"), box=box.SIMPLE_HEAD)
    table.add_column("memory")
    for heading in ("tasks", "success", "speak rate", "hint tokens", "faults"):
        table.add_column(heading, justify="right")
    for row in rows:
        label = row["memory"] + (f" (k={row['settings']['k']})" if "k" in row.get("settings", {}) else "")
        figures = f"{row['success']:.3f}", f"{row['speak_rate']:.2f}", f"{row['hint_tokens']:.1f}"
        table.add_row(Text(label), str(row["tasks"]), *figures, str(row["faults"]))
    console = Console(highlight=False, markup=False)
    console.print(table)
    if "by_kind" in rows[0]:
        kinds = Table("kind", "memory", "tasks", "success", "speak rate", box=box.SIMPLE_HEAD)
        for kind in rows[0]["by_kind"]:
            for row in rows:
                cell = row["by_kind"][kind]
                figures = str(cell["tasks"]), f"{cell['success']:.2f}", f"{cell['speak_rate']:.2f}"
                kinds.add_row(kind if row is rows[0] else "", row["memory"], *figures)
        console.print(kinds)
    if (usage := results["usage"])["requests"]:
        counts = "{requests:,} requests, {input_tokens:,} tokens in, {output_tokens:,} out, cost {cost:.4f}"
        console.print(f"Endpoints, over the whole run: {counts.format(**usage)}")
    for note in results["notes"]:
        console.print(note)
