"""Plays the same tasks with each memory. Interrupted, it goes on from the memories and episodes that it has."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from mempi.bank.bank import Bank
from mempi.rollout.scheduler import Runner
from mempi.types import Memory
from mempi.utils.files import read_json, write_json
from mempi.utils.seeding import digest
from mempi.utils.spending import Meter
from mempi_configs.schema import CompareConfig
from mempi_eval.episodes import write_trials
from mempi_eval.notes import notes_on
from mempi_eval.results import FORMAT, RESULTS, add_composition, summarise
from mempi_eval.sitting import FITTED, Examiner, Sitting, needs_bank
from mempi_eval.suites import left_out

UNFINISHED = ".unfinished"


def evaluate(
    runner: Runner,
    memories: Mapping[str, Memory],
    split: str,
    bank: Callable[[], Bank],
    tokenizer: str,
    folder: Path,
    meter: Meter | None = None,
    rules: CompareConfig | None = None,
    shaped_by: Callable[[str], object] = lambda _: None,
    notes: Sequence[str] = (),
    then: Callable[[dict[str, Any]], None] = lambda _: None,
) -> dict[str, Any]:
    """Writes the episodes and the results into `folder`. `bank` is called only if a memory needs it.

    Unfinished work on a memory is used again only while `shaped_by(name)`, its bank and its guide are the same.
    It is kept until `then` has dealt with the results.
    """
    meter = meter or Meter()
    examiner = Examiner(runner, rules or CompareConfig(), split, folder)
    drafts = {}
    bank_digest = cache(lambda: digest(list(map(asdict, bank()))))
    for name, memory in memories.items():  # first, so that a missing bank or guide is found at once
        lessons = bank_digest() if needs_bank(memory) and not examiner.stored(name, memory) else None
        key = digest(name, shaped_by(name), lessons, getattr(memory, "fingerprint", str)())
        drafts[name] = folder / UNFINISHED / key[:16]
    sittings = {name: _sit(examiner, name, memory, bank, meter, drafts[name]) for name, memory in memories.items()}
    write_trials(folder, {name: sitting.trials for name, sitting in sittings.items()})

    task_count = len(runner.suite.task_ids(split))
    kind_of = getattr(runner.suite, "kind", None)
    rows = summarise(sittings, task_count, partial(_count_tokens, tokenizer), kind_of, examiner.rules.baselines)
    if seen_share := getattr(runner.suite, "seen_share", None):
        add_composition(rows, seen_share)
    unfit = left_out(runner.suite, split)
    results = {"format": FORMAT, "env": runner.suite.name, "split": split, "seed": runner.seed, "results": rows}
    results |= {"left_out": unfit, "usage": meter.spent}
    own = [runner.suite.note] if hasattr(runner.suite, "note") else []
    results["notes"] = [*notes_on(rows, split, len(unfit), examiner.rules.oracle), *own, *notes]
    write_json(folder / RESULTS, results)
    then(results)
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    return results


def _sit(examiner: Examiner, name: str, memory: Any, bank: Callable[[], Bank], meter: Meter, draft: Path) -> Sitting:
    played = draft.with_suffix(".played")
    fitted = draft.with_suffix(".fitted")
    saved = examiner.folder / FITTED / name
    if played.exists():
        return Sitting.of(read_json(played, FORMAT))
    with examiner.runner.journaled(draft.with_suffix(".episodes")):
        # Another run with other settings may have saved over it since.
        if fitted.exists() and saved.exists() and read_json(fitted)["saved"] == saved.stat().st_mtime_ns:
            examiner.load(name, memory, saved)
            costs = read_json(fitted)["costs"]
        else:
            costs = examiner.fit(name, memory, bank)
            if saved.exists() and hasattr(memory, "fit") and hasattr(memory, "load"):
                write_json(fitted, {"costs": costs, "saved": saved.stat().st_mtime_ns})
        before = meter.spent
        sitting = examiner.play(name, memory)
        sitting.facts |= costs | {"usage": {count: total - before[count] for count, total in meter.spent.items()}}
        write_json(played, {"format": FORMAT, **asdict(sitting)})
    getattr(memory, "close", lambda: None)()
    return sitting


def _count_tokens(tokenizer: str, text: str) -> int:
    return len(_tokenizer(tokenizer)(text, add_special_tokens=False, verbose=False).input_ids)


@cache
def _tokenizer(name: str) -> Any:
    from mempi.models.loading import load_tokenizer  # loads torch, which checking an environment does not need

    return load_tokenizer(name)
