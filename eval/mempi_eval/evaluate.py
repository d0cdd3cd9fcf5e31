"""Plays the same tasks with each memory."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from mempi.agents.spending import Meter
from mempi.bank.bank import Bank
from mempi.errors import require
from mempi.files import write_json, write_jsonl
from mempi.rollout.runner import Runner
from mempi.types import Episode, Memory
from mempi_eval.results import FORMAT, summarise
from mempi_eval.suites import left_out

log = logging.getLogger(__name__)

RESULTS, EPISODES = "results.json", "episodes.jsonl"
NOTES = {
    "train": "These are the training tasks: the bank and the guide have seen them.",
    "validation": "Checkpoints, thresholds and k are picked on these tasks, so the scores flatter them.",
    "all": "These include the training tasks, which the bank and the guide have seen.",
}


def play_split(runner: Runner, memory: Memory, split: str, label: str = "episodes") -> list[Episode]:
    return runner.play_advised(runner.contexts(runner.suite.task_ids(split)), memory.advise, label)


def evaluate(
    runner: Runner,
    memories: Mapping[str, Memory],
    split: str,
    bank: Callable[[], Bank],
    tokenizer: str,
    folder: Path,
    meter: Meter | None = None,
) -> dict[str, Any]:
    """Writes the episodes and the results into `folder`. `bank` is called only if a memory needs it."""
    for name, memory in memories.items():
        if hasattr(memory, "fit"):
            log.info("fitting %s", name)
            memory.fit(bank(), partial(_play_for_fitting, runner))
    played, usage, meter = {}, {}, meter or Meter()
    for name, memory in memories.items():
        log.info("evaluating %s on the %s split", name, split)
        before = meter.spent
        played[name] = play_split(runner, memory, split, name)
        usage[name] = {count: total - before[count] for count, total in meter.spent.items()}
        if hasattr(memory, "close"):
            memory.close()
    write_episodes(folder / EPISODES, played)

    task_count, kind_of = len(runner.suite.task_ids(split)), getattr(runner.suite, "kind", None)
    rows = summarise(played, task_count, partial(_count_tokens, tokenizer), kind_of)
    for row in rows:
        row["settings"] = getattr(memories[row["memory"]], "settings", {})
        row["usage"] = usage[row["memory"]]
    advised = any(row["speak_rate"] for row in rows)
    notes = [NOTES[split]] if split in NOTES and advised else []
    if unfit := left_out(runner.suite, split):
        notes.append(f"{len(unfit)} more tasks cannot be graded here and are left out; {RESULTS} lists them.")
    results = {"format": FORMAT, "env": runner.suite.name, "split": split, "seed": runner.seed, "results": rows}
    results |= {"left_out": unfit, "usage": meter.spent, "notes": notes}
    write_json(folder / RESULTS, results)
    return results


def write_episodes(path: Path, played: Mapping[str, Sequence[Episode]]) -> None:
    write_jsonl(path, ({"format": FORMAT, "memory": name, **asdict(e)} for name, each in played.items() for e in each))


def _play_for_fitting(runner: Runner, memory: Memory, split: str) -> list[Episode]:
    require(split in ("train", "validation"), f"a memory may be fitted on train or validation tasks, not on {split}")
    return play_split(runner, memory, split)


def _count_tokens(tokenizer: str, text: str) -> int:
    return len(_tokenizer(tokenizer)(text, add_special_tokens=False, verbose=False).input_ids)


@cache
def _tokenizer(name: str) -> Any:
    from mempi.pretrained import load_tokenizer  # loads torch, which checking an environment does not need

    return load_tokenizer(name)
