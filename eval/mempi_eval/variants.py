"""The settings of a sweep against each other: a row for each, a test for each pair, and their training curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mempi.runtime.metrics import METRICS, MetricsLog
from mempi_eval import intervals
from mempi_eval.results import Row
from mempi_eval.verdict import STAGE_ONE, STAGE_TWO

LEVEL = 0.05
MOST_FINDINGS = 6  # that are put in words
CURVES = {
    "distill": ("loss",),
    "reinforce": ("reward", "speak_rate", "kl"),
    "validation": ("success", "speak_rate"),
}
KEPT = ("memory", "tasks", "seeds", "success", "interval", "speak_rate", "hint_tokens", "attempt_budget")
MARKS = ("caveat", "mode", "unusable_share")


@dataclass
class Setting:
    """Runs that differ only in their seed or their memories, pooled."""

    name: str
    suite: tuple[str, str]  # the environment and the split
    options: Mapping[str, Any]  # those that set it apart
    rows: dict[str, Row]  # by memory
    tasks: list[str]
    seeds: list[int]
    outcomes: dict[str, np.ndarray]  # by memory: [tasks, seeds]
    folders: list[Path]

    def on(self, memory: str, tasks: Sequence[str], seeds: Sequence[int]) -> np.ndarray:
        """That memory's outcomes [tasks, seeds] on some of the tasks and seeds."""
        places = {task: place for place, task in enumerate(self.tasks)}
        return self.outcomes[memory][np.ix_([places[task] for task in tasks], list(map(self.seeds.index, seeds)))]


def compare_settings(settings: Sequence[Setting], baselines: Sequence[str]) -> dict[str, Any] | None:
    """`rows`, `pairs` and `findings`; None unless two settings played one memory on one suite.

    Every pair is tested and the correction covers them all, so it holds for the best setting too, which is only known
    afterwards.
    """
    rows = []
    pairs = []
    notes = []
    for memory, rivals in _rivals(settings, baselines):
        rivals_by_success = sorted(rivals, key=lambda each: -each.rows[memory]["success"])
        best = rivals_by_success[0]
        against_best = {}
        for better, worse in combinations(rivals_by_success, 2):
            if obstacle := _obstacle(memory, worse, better):
                notes.append(f"Settings that {obstacle} are not tested against each other.")
                continue
            pairs.append(_tested(memory, worse, better))
            if better is best:
                against_best[worse.name] = pairs[-1]
        rows += [_row(memory, each, each is best, against_best.get(each.name)) for each in rivals]
    for pair, adjusted in zip(pairs, intervals.holm([pair["p"] for pair in pairs]), strict=True):
        pair["p_holm"] = adjusted
    return {"rows": rows, "pairs": pairs, "findings": [*_findings(pairs), *dict.fromkeys(notes)]} if rows else None


def training_curves(settings: Sequence[Setting]) -> dict[str, dict[str, dict[str, list[float]]]]:
    """By `<stage>/<metric>` and setting: the steps that all its runs logged, with their mean, least and greatest."""
    curves: dict[str, dict[str, dict[str, list[float]]]] = {
        f"{stage}/{name}": {} for stage, names in CURVES.items() for name in names
    }
    for setting in settings:
        runs = [_logged(folder) for folder in setting.folders if (folder / METRICS).is_file()]
        for key, lines in curves.items():
            if steps := sorted(set.intersection(*(set(run[key]) for run in runs))) if runs else []:
                values = [[run[key][step] for run in runs] for step in steps]
                band = {"low": [min(each) for each in values], "high": [max(each) for each in values]}
                lines[setting.name] = {"step": steps, "mean": [fmean(each) for each in values], **band}
    return {key: lines for key, lines in curves.items() if lines}


def _logged(folder: Path) -> dict[str, dict[float, float]]:
    by_step: dict[str, dict[float, float]] = defaultdict(dict)
    for line in MetricsLog(folder / METRICS).read():
        for name in CURVES.get(line["stage"], ()):
            if line.get(name) is not None:
                by_step[f"{line['stage']}/{name}"][line["step"]] = line[name]
    return by_step


def _rivals(settings: Sequence[Setting], baselines: Sequence[str]) -> Iterator[tuple[str, list[Setting]]]:
    """Each memory that the settings are judged by, with the settings of one suite that played it."""
    for suite in dict.fromkeys(setting.suite for setting in settings):
        peers = [setting for setting in settings if setting.suite == suite]
        played = {memory: [each for each in peers if memory in each.rows] for peer in peers for memory in peer.rows}
        shared = [memory for memory in played if len(played[memory]) > 1]
        for memory in _subjects(shared, {key for peer in peers for key in peer.options}, baselines):
            yield memory, played[memory]


def _subjects(memories: Sequence[str], keys: set[str], baselines: Sequence[str]) -> list[str]:
    """Those whose own options vary, and for any other option the guide; without one, all but the baselines."""
    own = [memory for memory in memories if any(key.startswith(f"memory.{memory}.") for key in keys)]
    if own and all(key.startswith("memory.") for key in keys):
        return own
    guide = [memory for memory in (STAGE_TWO, STAGE_ONE) if memory in memories][:1]
    others = guide or [memory for memory in memories if memory not in baselines] or memories
    return list(dict.fromkeys([*others, *own]))


def _obstacle(memory: str, one: Setting, other: Setting) -> str | None:
    if one.rows[memory]["attempt_budget"] != other.rows[memory]["attempt_budget"]:
        return "have different numbers of attempts"
    if not set(one.seeds) & set(other.seeds):
        return "have no seed in common"
    if 2 * len(set(one.tasks) & set(other.tasks)) <= min(len(one.tasks), len(other.tasks)):  # faults take away a few
        return "played mostly different tasks"
    return None


def _tested(memory: str, setting: Setting, baseline: Setting) -> Row:
    tasks = sorted(set(setting.tasks) & set(baseline.tasks))
    seeds = sorted(set(setting.seeds) & set(baseline.seeds))
    found = intervals.difference(setting.on(memory, tasks, seeds) - baseline.on(memory, tasks, seeds))
    names = {"memory": memory, "setting": setting.name, "baseline": baseline.name}
    figures = {"difference": found.mean, "interval": [found.low, found.high], "p": found.p}
    return {**names, "tasks": len(tasks), "seeds": len(seeds), **figures}


def _row(memory: str, setting: Setting, is_best: bool, versus: Row | None) -> Row:
    row = {key: setting.rows[memory].get(key) for key in (*KEPT, *MARKS)}
    by_seed = setting.outcomes[memory].mean(0).tolist()
    return {"setting": setting.name, **row, "by_seed": by_seed, "best": is_best, "versus": versus}


def _findings(pairs: Sequence[Row]) -> Iterator[str]:
    shown = sorted((pair for pair in pairs if pair["p_holm"] < LEVEL), key=lambda pair: pair["p_holm"])
    for pair in shown[:MOST_FINDINGS]:
        # On the tasks and seeds that both have, the order may be the other way round.
        winner, loser = ("setting", "baseline") if pair["difference"] > 0 else ("baseline", "setting")
        yield f"{pair[winner]} beat {pair[loser]} by {abs(pair['difference']):.3f} in the success of {pair['memory']}."
    if len(shown) > MOST_FINDINGS:
        yield f"{len(shown) - MOST_FINDINGS} more pairs differ; the report lists every pair."
    if pairs and not shown:
        yield f"No setting was shown to beat another: every corrected p is at least {LEVEL}."
    if any(pair["seeds"] == 1 for pair in pairs):
        yield "A test with one seed holds the spread between tasks, but not that between runs; sweep over seed too."
