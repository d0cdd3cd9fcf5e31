"""What a reader must know before trusting a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mempi.runtime.run_folder import RESULTS
from mempi_eval.results import MOSTLY

SPLIT_NOTES = {
    "train": "These are the training tasks: the bank and the guide have seen them.",
    "validation": "Checkpoints, thresholds and k are picked on these tasks, so the scores flatter them.",
    "all": "These include the training tasks, which the bank and the guide have seen.",
}
MODES = {"online": "learned from each task's outcome once it was over", "frozen": "learned nothing from these tasks"}


def notes_on(rows: Sequence[Mapping[str, Any]], split: str, unfit: int, oracle: bool) -> list[str]:
    """The caveats to print under a table of results.

    `unfit` counts the tasks that screening left out, and `oracle` says whether hidden checks steered the retries.
    """
    notes = [SPLIT_NOTES[split]] if split in SPLIT_NOTES and any(row["speak_rate"] for row in rows) else []
    if unfit:
        notes.append(f"{unfit} more tasks cannot be graded here and are left out; {RESULTS} lists them.")
    if oracle and any(row["attempt_budget"] > 1 for row in rows):
        notes.append("Hidden checks decided when to retry and which attempt counts (compare.oracle).")
    for mode, meaning in MODES.items():
        if names := [row["memory"] for row in rows if row["mode"] == mode]:
            notes.append(f"{mode.capitalize()}: {', '.join(names)} {meaning}.")
    for row in rows:
        if (row["unusable_share"] or 0) > MOSTLY:
            notes.append(
                f"{row['unusable_share']:.0%} of what the model of {row['memory']} wrote was unusable, "
                "so beating it proves nothing."
            )
        if row["caveat"]:
            notes.append(f"{row['memory']} {row['caveat']}.")
    return [*notes, *outcome_notes(rows), *_too_long(rows), *_fit_costs(rows)]


def failure_notes(causes: Mapping[str, str]) -> list[str]:
    """Why each memory that failed has no row."""
    notes = [f"{name} failed, and is left out: {cause.rstrip('.')}." for name, cause in causes.items()]
    return [*notes, "The other rows are saved, and the same command plays only what failed."] if notes else []


def outcome_notes(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Which plays the rows' successes count. These hold for merged rows too."""
    return [*_samples(rows), *_faults(rows)]


def _named(row: Mapping[str, Any]) -> str:
    return f"{row['memory']} ({row['suite']})" if "suite" in row else str(row["memory"])


def _faults(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if counts := [f"{row['hint_faults']} for {_named(row)}" for row in rows if row.get("hint_faults")]:
        yield (
            "Tasks that ended in a fault on every try with a memory's hint, and played without it, count as its "
            f"failures: {', '.join(counts)}."
        )


def _samples(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    temperatures = sorted({row["sample_temperature"] for row in rows if "sample_temperature" in row})
    for temperature in temperatures:
        names = [_named(row) for row in rows if row.get("sample_temperature") == temperature]
        yield (
            f"The success and the tests of {', '.join(names)} are over all plays of each task at the agent's "
            f"temperature {temperature:g} (compare.samples). The other figures are those of the first play, "
            "at temperature 0."
        )
    if not temperatures and any("samples" in row for row in rows):
        yield "The samples give only pass@k, since an online memory can be paired only with the others' first plays."


def _too_long(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    wordings = {
        "long_tasks": "Tasks that did not fit a memory's max_prompt_tokens were played without its help",
        "long_examples": "Examples whose tasks did not fit a memory's max_prompt_tokens were left out of its training",
    }
    for key, wording in wordings.items():
        if counts := [f"{row[key]} for {row['memory']}" for row in rows if row.get(key)]:
            yield f"{wording}: {', '.join(counts)}."


def _fit_costs(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    parts = {row["memory"]: row.get("fit_parts", {}).values() for row in rows}
    if names := [name for name, each in parts.items() if None in each]:
        yield f"The fit cost of {', '.join(names)} leaves out a bank or a guide whose making is not on record."
    if names := [name for name, each in parts.items() if any(part and part["estimated"] for part in each)]:
        yield f"The run did not count Stage 2's episodes, so for {', '.join(names)} they come from its config."
