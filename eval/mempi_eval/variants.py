"""The settings of a sweep against each other: a row for each, a test for each pair, and their training curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from mempi.runtime.metrics import METRICS, MetricsLog
from mempi_eval.outcomes import Outcome, Paired, add_holm, pair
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
    paired: Paired  # its memories' outcomes
    folders: list[Path]

    def outcomes(self, memory: str) -> list[Outcome]:
        """That memory's, under the setting's name."""
        return [outcome._replace(name=self.name) for outcome in self.paired.outcomes if outcome.name == memory]


def compare_settings(settings: Sequence[Setting], baselines: Sequence[str]) -> dict[str, Any] | None:
    """`rows`, `pairs` and `findings`; None unless two settings played one memory on one suite.

    Every pair is tested and the correction covers them all, so it holds for the best setting too, which is only known
    afterwards.
    """
    rows = []
    tests = []
    notes = []
    for memory, rivals in _rivals(settings, baselines):
        rivals_by_success = sorted(rivals, key=lambda setting: -setting.rows[memory]["success"])
        best = rivals_by_success[0]
        against_best = {}
        for better, worse in combinations(rivals_by_success, 2):
            paired = pair([*worse.outcomes(memory), *better.outcomes(memory)], [worse.name, better.name])
            if obstacle := _obstacle(memory, worse, better, paired):
                notes.append(f"Settings that {obstacle} are not tested against each other.")
                continue
            sizes = {"tasks": len(paired.tasks), "seeds": len(paired.seeds)}
            tests.append({"memory": memory, "setting": worse.name, **sizes, **paired.test(worse.name, better.name)})
            if better is best:
                against_best[worse.name] = tests[-1]
        rows += [_row(memory, setting, setting is best, against_best.get(setting.name)) for setting in rivals]
    add_holm(tests)
    return {"rows": rows, "pairs": tests, "findings": [*_findings(tests), *dict.fromkeys(notes)]} if rows else None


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


def _obstacle(memory: str, one: Setting, other: Setting, paired: Paired) -> str | None:
    if one.rows[memory]["attempt_budget"] != other.rows[memory]["attempt_budget"]:
        return "have different numbers of attempts"
    if not paired.seeds:
        return "have no seed in common"
    if 2 * len(paired.tasks) <= min(len(one.paired.tasks), len(other.paired.tasks)):  # faults take away a few
        return "played mostly different tasks"
    return None


def _row(memory: str, setting: Setting, is_best: bool, versus: Row | None) -> Row:
    row = {key: setting.rows[memory].get(key) for key in (*KEPT, *MARKS)}
    by_seed = setting.paired.successes[memory].mean(0).tolist()
    return {"setting": setting.name, **row, "by_seed": by_seed, "best": is_best, "versus": versus}


def _findings(tests: Sequence[Row]) -> Iterator[str]:
    shown = sorted((test for test in tests if test["p_holm"] < LEVEL), key=lambda test: test["p_holm"])
    for test in shown[:MOST_FINDINGS]:
        # On the tasks and seeds that both have, the order may be the other way round.
        winner, loser = ("setting", "baseline") if test["difference"] > 0 else ("baseline", "setting")
        yield f"{test[winner]} beat {test[loser]} by {abs(test['difference']):.3f} in the success of {test['memory']}."
    if len(shown) > MOST_FINDINGS:
        yield f"{len(shown) - MOST_FINDINGS} more pairs differ; the report lists every pair."
    if tests and not shown:
        yield f"No setting was shown to beat another: every corrected p is at least {LEVEL}."
    if any(test["seeds"] == 1 for test in tests):
        yield "A test with one seed holds the spread between tasks, but not that between runs; sweep over seed too."
