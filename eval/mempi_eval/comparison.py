"""Plays the same tasks with each memory. Interrupted, it goes on from the memories and episodes that it has."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from mempi.episodes.records import COMPARISON, FITTING, Work
from mempi.errors import PACKAGES
from mempi.memory.base import BaseMemory
from mempi.models.freeing import empty_device_cache, free_memory, release
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.subset import left_out
from mempi.runtime.run_folder import RESULTS
from mempi.runtime.training_record import EXPORTED, TrainingRecord
from mempi.types import Bank, Memory
from mempi.utils.files import read_json, write_json
from mempi.utils.hooks import provides, with_defaults
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.schema import CompareConfig
from mempi_eval.episode_needs import episodes_to_test
from mempi_eval.episodes import write_trials
from mempi_eval.evaluator import FITTED, Evaluator, MemoryResult, can_be_loaded, needs_bank
from mempi_eval.failures import Failures
from mempi_eval.fit_costs import FitCosts, cost_fields, stored_cost_fields
from mempi_eval.learning import guide_validations, own_validations
from mempi_eval.memories import MemorySet
from mempi_eval.notes import failure_notes, notes_on
from mempi_eval.outcomes import pair_comparison
from mempi_eval.results import FORMAT, add_suite_measures, summarise
from mempi_eval.verdict import STAGE_ONE, STAGE_TWO, verdict

COMPARED = "compared"  # in the table's folder: each memory's result, which names its episodes by their keys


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

    The trained guides are played first, and each memory's models are freed before the next is played. A memory that
    fails is left out, and listed under `failed`. A memory's result is used again while its settings, its bank
    and its guide are the same.
    """
    meter = meter or SpendingMeter()
    suite = scheduler.suite
    evaluator = Evaluator(scheduler, rules or CompareConfig(), split, folder)
    memories = {name: with_defaults(memory, BaseMemory) for name, memory in compared.memories.items()}
    failures = Failures(list(memories))
    drafts = _drafts(evaluator, memories, compared, bank, failures)
    costs = FitCosts(compared.bank_run, len(suite.task_ids("validation")))
    played = {}
    order = sorted(drafts, key=lambda name: _urgency(name, memories[name]))
    for place, name in enumerate(order):
        memory = memories[name]
        scheduler.ledger.budget.kept_back = sum(_still_to_test(evaluator, later) for later in order[place:])
        try:
            with failures.of(name):
                result = _result(evaluator, name, memory, bank, meter, drafts[name], compared)
                result.facts |= _origin(evaluator, name, memory, costs, result)
                result.facts["servable"] = name not in compared.passed and _is_servable(memory, result)
                played[name] = result
        finally:
            if name not in played:
                with suppress(Exception):  # it may never have been opened
                    memory.close()
                free_memory()
            release(compared.llm)  # a memory of the user's may have left it loaded
            empty_device_cache()
    if failures.causes and not played:
        raise failures.as_one_error()
    played = {name: played[name] for name in memories if name in played}  # the table has the user's order
    trials = {name: result.trials for name, result in played.items()}
    write_trials(folder, trials)

    kind_of = suite.kind if provides(suite, "kind") else None
    count_tokens = partial(_count_tokens, tokenizer)
    paired = pair_comparison([{"memory": name, **result.facts} for name, result in played.items()], trials)
    rows = summarise(played, paired, len(suite.task_ids(split)), count_tokens, kind_of, evaluator.rules.baselines)
    add_suite_measures(rows, suite)
    unfit = left_out(suite, split)
    notes = notes_on(rows, split, len(unfit), evaluator.rules.oracle)
    failed = failures.causes
    results = {
        "format": FORMAT,
        "env": suite.name,
        "split": split,
        "seed": scheduler.seed,
        "results": rows,
        "left_out": unfit,
        "usage": meter.spent,
        "notes": [*failure_notes(failed), *notes, *filter(None, [suite.note]), *compared.notes],
        "verdict": verdict(rows, paired.successes, list(failed), TrainingRecord.read(compared.run), paired.scores),
        **({"failed": failed} if failed else {}),
    }
    write_json(folder / RESULTS, results)
    if not failed:
        _forget_users_memories(drafts, compared.memories)
    return results


def failed_memories(folder: Path) -> dict[str, str]:
    """The cause for each memory that the folder's results list as failed."""
    path = folder / RESULTS
    return dict(read_json(path, FORMAT).get("failed", {})) if path.exists() else {}


def _urgency(name: str, memory: BaseMemory) -> int:
    """The guide, then its variants, then the rest: a baseline may train for hours."""
    if not _is_trained_guide(memory):
        return 2
    return 0 if name == "mempi" else 1


def _is_trained_guide(memory: BaseMemory) -> bool:
    return memory.starts_from is not None and not provides(memory, "fit")


def _is_servable(memory: BaseMemory, result: MemoryResult) -> bool:
    """Whether `mempi-serve` would do with its saved copy what was done here: give one hint, and learn nothing."""
    is_frozen = result.facts["mode"] != "online"
    only_advises = result.facts["attempt_budget"] == 1 and not provides(memory, "wrap")
    return is_frozen and only_advises and can_be_loaded(memory)


def _drafts(
    evaluator: Evaluator,
    memories: Mapping[str, BaseMemory],
    compared: MemorySet,
    bank: Callable[[], Bank],
    failures: Failures,
) -> dict[str, Path]:
    """Where each memory's result is kept. This comes first, so that a missing bank or guide is found at once.

    That refuses a comparison which has cost nothing yet. One that ends a training run goes on with the other memories.
    """
    after_training = compared.run == evaluator.folder
    bank_digest = cache(lambda: digest(list(map(asdict, bank()))))
    ledger = evaluator.scheduler.ledger
    drafts = {}
    for name, memory in memories.items():
        with failures.of(name) if after_training else nullcontext():
            lessons = bank_digest() if needs_bank(memory) and not evaluator.stored(name, memory) else None
            key = digest(name, compared.settings.get(name), lessons, memory.fingerprint(), ledger.world.key)
            drafts[name] = ledger.table.folder / COMPARED / key[:16]
    return drafts


def _origin(
    evaluator: Evaluator, name: str, memory: BaseMemory, costs: FitCosts, result: MemoryResult
) -> dict[str, Any]:
    """The fields of its row that say what it cost to fit, how it validated and, for a guide, which step it is."""
    if stored := evaluator.stored(name, memory):
        return stored_cost_fields(stored)
    fields = cost_fields(costs.inherited(memory), result.facts)
    fields["validations"] = own_validations(fields["total_fit_episodes"], result.facts)
    if memory.starts_from and _is_trained_guide(memory):
        guide = memory.starts_from.resolve()
        record = TrainingRecord.read(guide.parent) if guide.name == EXPORTED else None
        fields["guide_step"] = record.exported_step() if record else None
        if name in (STAGE_ONE, STAGE_TWO):  # the guide's variants would repeat their curves
            fields["validations"] = guide_validations(guide, fields["total_fit_episodes"], costs.validation_tasks)
    return fields


def _result(
    evaluator: Evaluator,
    name: str,
    memory: BaseMemory,
    bank: Callable[[], Bank],
    meter: SpendingMeter,
    draft: Path,
    compared: MemorySet,
) -> MemoryResult:
    """A passed object may have changed unseen. It is asked again, and only the episodes of the same hints stand."""
    scheduler = evaluator.scheduler
    is_passed = name in compared.passed
    played = draft.with_suffix(".played")
    fitted = draft.with_suffix(".fitted")
    saved = evaluator.folder / FITTED / name
    # Another run with other settings may have saved over it since.
    is_saved = fitted.exists() and saved.exists() and read_json(fitted)["saved"] == saved.stat().st_mtime_ns
    if played.exists() and not is_passed and (is_saved or not fitted.exists()):
        return MemoryResult.of(read_json(played, FORMAT), scheduler.table)

    with scheduler.working_on(Work(FITTING, memory=name), adviser=draft.name):
        if is_saved and not is_passed and can_be_loaded(memory):
            evaluator.load(name, memory, saved)
            costs = read_json(fitted)["costs"]
        else:
            costs = evaluator.fit(name, memory, bank)
            if saved.exists():
                write_json(fitted, {"costs": costs, "saved": saved.stat().st_mtime_ns})
    scheduler.ledger.budget.kept_back -= _still_to_test(evaluator, name)
    with scheduler.working_on(Work(COMPARISON, memory=name), adviser=_adviser(name, memory, compared) or draft.name):
        before = meter.spent
        result = evaluator.play(name, memory)
        result.facts |= costs | {"usage": {count: total - before[count] for count, total in meter.spent.items()}}
        write_json(played, {"format": FORMAT, **result.record()})
    memory.close()
    return result


def _adviser(name: str, memory: BaseMemory, compared: MemorySet) -> str | None:
    """A memory that learns nothing here advises by its own options and files alone, whatever else the run changes."""
    if provides(memory, "fit") or provides(memory, "observe"):
        return None
    settings = compared.settings.get(name, {})
    own = {key: value for key, value in settings.items() if key.startswith(("memory.", "sources.memory.", "llm"))}
    return digest(own, memory.fingerprint())[:16]


def _still_to_test(evaluator: Evaluator, name: str) -> int:
    """The episodes to keep back for a memory that has not had its turn."""
    table = evaluator.scheduler.table
    tasks = len(evaluator.scheduler.suite.task_ids(evaluator.split))
    if name in table.memories_compared():
        return max(tasks - table.played([COMPARISON], memory=name).episodes, 0)
    return episodes_to_test(evaluator.rules, name, tasks)


def _forget_users_memories(drafts: Mapping[str, Path], memories: Mapping[str, Memory]) -> None:
    """They may read files that mempi cannot see, so a later comparison asks them again."""
    for name, draft in drafts.items():
        if type(memories[name]).__module__.partition(".")[0] not in PACKAGES:
            for suffix in (".played", ".fitted"):
                draft.with_suffix(suffix).unlink(missing_ok=True)


def _count_tokens(tokenizer: str, text: str) -> int:
    return len(_tokenizer(tokenizer)(text, add_special_tokens=False, verbose=False).input_ids)


@cache
def _tokenizer(name: str) -> Any:
    from mempi.models.loading import load_tokenizer  # loads torch, which checking an environment does not need

    return load_tokenizer(name)
