"""Plays the same tasks with each memory. Interrupted, it goes on from the memories and episodes that it has."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from mempi.memory.base import BaseMemory
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.subset import left_out
from mempi.runtime.run_folder import RESULTS
from mempi.types import Bank
from mempi.utils.files import read_json, write_json
from mempi.utils.hooks import provides, with_defaults
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.schema import CompareConfig
from mempi_eval.episodes import write_trials
from mempi_eval.evaluator import FITTED, Evaluator, MemoryResult, can_be_loaded, needs_bank
from mempi_eval.memories import MemorySet
from mempi_eval.notes import notes_on
from mempi_eval.results import FORMAT, add_suite_measures, summarise

UNFINISHED = ".unfinished"


def compare(
    scheduler: Scheduler,
    compared: MemorySet,
    split: str,
    bank: Callable[[], Bank],
    tokenizer: str,
    folder: Path,
    meter: SpendingMeter | None = None,
    rules: CompareConfig | None = None,
) -> dict[str, Any]:
    """Writes the episodes and the results into `folder`. `bank` is called only if a memory needs it.

    A memory's unfinished work is used again while its settings, its bank and its guide are the same.
    """
    meter = meter or SpendingMeter()
    suite = scheduler.suite
    evaluator = Evaluator(scheduler, rules or CompareConfig(), split, folder)
    memories = {name: with_defaults(memory, BaseMemory) for name, memory in compared.memories.items()}
    drafts = {}
    bank_digest = cache(lambda: digest(list(map(asdict, bank()))))
    for name, memory in memories.items():  # first, so that a missing bank or guide is found at once
        lessons = bank_digest() if needs_bank(memory) and not evaluator.stored(name, memory) else None
        key = digest(name, compared.settings.get(name), lessons, memory.fingerprint())
        drafts[name] = folder / UNFINISHED / key[:16]
    played = {name: _result(evaluator, name, memory, bank, meter, drafts[name]) for name, memory in memories.items()}
    write_trials(folder, {name: result.trials for name, result in played.items()})

    kind_of = suite.kind if provides(suite, "kind") else None
    count_tokens = partial(_count_tokens, tokenizer)
    rows = summarise(played, len(suite.task_ids(split)), count_tokens, kind_of, evaluator.rules.baselines)
    add_suite_measures(rows, suite)
    unfit = left_out(suite, split)
    notes = notes_on(rows, split, len(unfit), evaluator.rules.oracle)
    results = {
        "format": FORMAT,
        "env": suite.name,
        "split": split,
        "seed": scheduler.seed,
        "results": rows,
        "left_out": unfit,
        "usage": meter.spent,
        "notes": [*notes, *filter(None, [suite.note]), *compared.notes],
    }
    write_json(folder / RESULTS, results)
    return results


def discard_unfinished_work(folder: Path) -> None:
    """Drops the unfinished work that `compare` keeps, once its results have been dealt with."""
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)


def _result(
    evaluator: Evaluator, name: str, memory: BaseMemory, bank: Callable[[], Bank], meter: SpendingMeter, draft: Path
) -> MemoryResult:
    played = draft.with_suffix(".played")
    fitted = draft.with_suffix(".fitted")
    saved = evaluator.folder / FITTED / name
    if played.exists():
        return MemoryResult.of(read_json(played, FORMAT))
    with evaluator.scheduler.journaled(draft.with_suffix(".episodes")):
        # Another run with other settings may have saved over it since.
        if fitted.exists() and saved.exists() and read_json(fitted)["saved"] == saved.stat().st_mtime_ns:
            evaluator.load(name, memory, saved)
            costs = read_json(fitted)["costs"]
        else:
            costs = evaluator.fit(name, memory, bank)
            if saved.exists() and can_be_loaded(memory):
                write_json(fitted, {"costs": costs, "saved": saved.stat().st_mtime_ns})
        before = meter.spent
        result = evaluator.play(name, memory)
        result.facts |= costs | {"usage": {count: total - before[count] for count, total in meter.spent.items()}}
        write_json(played, {"format": FORMAT, **result.record()})
    memory.close()
    return result


def _count_tokens(tokenizer: str, text: str) -> int:
    return len(_tokenizer(tokenizer)(text, add_special_tokens=False, verbose=False).input_ids)


@cache
def _tokenizer(name: str) -> Any:
    from mempi.models.loading import load_tokenizer  # loads torch, which checking an environment does not need

    return load_tokenizer(name)
