"""Several runs as one table. Runs that differ only in their seed or their memories share a section."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, first_line, require
from mempi.runtime.migrate import migrated_results
from mempi.runtime.run_folder import CONFIG, RESULTS, read_config, read_sources
from mempi.runtime.training_record import TrainingRecord
from mempi.utils.files import read_json, write_json
from mempi_configs.fingerprints import world_sources
from mempi_configs.keys import flattened, is_incidental
from mempi_configs.sweep_jobs import described
from mempi_eval import intervals
from mempi_eval.episodes import read_trials
from mempi_eval.notes import outcome_notes
from mempi_eval.outcomes import Outcome, outcomes_of, pair
from mempi_eval.results import FORMAT, Row, add_intervals, correct, mean
from mempi_eval.variants import Setting, compare_settings, training_curves
from mempi_eval.verdict import STAGE_TWO, verdict

# These say what was played or where it came from, and do not set one section apart from another.
NOT_SETTINGS = ("seed", "memories", "run", "bank", "merge", "compare.baselines", "compare.fitted", "tokenizer")
TRAINING_GROUPS = ("hinter", "collect", "guide", "distill", "algo")
AVERAGED = (
    *("score", "first_success", "speak_rate", "hint_tokens", "agent_tokens", "memory_tokens", "attempts"),
    *("memory_seconds", "episode_seconds", "inadmissible_share", "unusable_share", "forgetting"),
)
SUMMED = ("faults", "hint_faults")
FIT_COSTS = ("total_fit_episodes", "total_fit_tokens")
MEAN = "mean"


@dataclass
class Run:
    """One finished comparison, as read from its folder."""

    folder: Path
    results: dict[str, Any]
    config: dict[str, Any]
    options: dict[str, Any]  # the same, by dotted key
    outcomes: list[Outcome]
    learned_from: Mapping[str, Any]  # what its memories were given to learn from; empty where that is not on record

    @property
    def suite(self) -> tuple[str, str]:
        """The environment's name and the split that was played."""
        return self.results["env"], self.results["split"]

    def first_plays(self, memory: str) -> dict[str, bool]:
        """Whether the memory succeeded, by task."""
        plays = [outcome for outcome in self.outcomes if outcome.name == memory and not outcome.is_sample]
        return {play.task_id: play.success for play in plays}


def folders_named(pattern: str) -> list[Path]:
    """The folder of that name, or else whatever matches it as a glob."""
    return [Path(pattern)] if Path(pattern).is_dir() else list(map(Path, sorted(glob.glob(pattern), key=_natural)))  # noqa: PTH207


def find_runs(patterns: Sequence[str], own: Path) -> list[Path]:
    """The finished, unmerged comparisons that folders or globs name. `own`, the merge's folder, must not be one."""
    found = []
    for pattern in patterns:
        finished = [path for path in folders_named(pattern) if (path / RESULTS).is_file()]
        plain = [path for path in finished if "merged" not in read_json(path / RESULTS, FORMAT)]
        require(plain, f"merge: {pattern} is no folder with the {RESULTS} of a finished comparison")
        found += [path.resolve() for path in plain]
    require(own.resolve() not in found, f"output_dir={own} is one of the runs to merge; choose another")
    return list(dict.fromkeys(found))


def merge_runs(
    folders: Sequence[Path],
    target: Path,
    baselines: Sequence[str],
    swept: Mapping[Path, Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """Pools the runs over their seeds, tests memories against `baselines`, and writes the results in `target`.

    `swept` has, for each folder, the options that a sweep gave it. Without that, the runs' configs tell them apart.
    """
    runs = list(map(_read, folders))
    several_suites = len({run.suite for run in runs}) > 1
    several_splits = len({run.suite[1] for run in runs}) > 1
    sections: dict[str, list[Run]] = defaultdict(list)
    apart = {}
    for run in runs:
        peers = [other for other in runs if other.suite == run.suite]
        varied = _swept(run, peers, swept) if swept else _varied(run, peers)
        where = run.suite[: 1 + several_splits]
        name = " ".join([*where, *(f"{key}={value}" for key, value in varied.items())])
        sections[name].append(run)
        apart[name] = varied, " ".join([*(where if several_suites or not varied else ()), described(varied)]).strip()
    settings = []
    rows = []
    sentences = []
    for name, section in sections.items():
        varied, title = apart[name]
        setting, its_verdict = _section(section, title, varied, baselines)
        settings.append(setting)
        rows += [{"suite": name, "varied": varied, **row} for row in setting.rows.values()]
        sentences += [f"{name}: {sentence}" for sentence in its_verdict] if len(sections) > 1 else its_verdict
    if len(sections) > 1 and len(sections) == len({run.suite[0] for run in runs}):
        rows += _means(rows, len(sections))
    correct(rows)
    usage: Counter[str] = Counter({"requests": 0})
    for run in runs:
        usage.update(run.results["usage"])
    env, split = (", ".join(dict.fromkeys(run.suite[place] for run in runs)) for place in (0, 1))
    results = {"format": FORMAT, "env": env, "split": split, "merged": [folder.name for folder in folders]}
    results |= {"results": rows, "usage": dict(usage), "notes": _notes(runs, rows), "verdict": sentences}
    results |= {"variants": compare_settings(settings, baselines), "curves": training_curves(settings)}
    write_json(target / RESULTS, results)
    return results


def _notes(runs: Sequence[Run], rows: Sequence[Row]) -> list[str]:
    """The runs' notes, once each. Those on their outcomes are written anew, for the merged rows."""
    notes = []
    for run in runs:
        replaced = outcome_notes(run.results["results"])
        notes += [note for note in run.results["notes"] if note not in replaced]
    return list(dict.fromkeys([*notes, *outcome_notes([row for row in rows if row["suite"] != MEAN])]))


def _natural(name: str) -> str:
    """Sorts 16 before 128."""
    return re.sub(r"(?<![\d.])\d+", lambda number: number[0].zfill(12), name)


def _read(folder: Path) -> Run:
    results = migrated_results(read_json(folder / RESULTS, FORMAT))
    try:
        played = {row["memory"] for row in results["results"]}
        config: dict[str, Any] = read_config(folder / CONFIG) if (folder / CONFIG).exists() else {}
        config["memory"] = {name: node for name, node in config.get("memory", {}).items() if name in played}
        outcomes = list(outcomes_of(results["results"], read_trials(folder), results["seed"]))
        training = TrainingRecord.read(Path(config["run"])) if config.get("run") else TrainingRecord.read(folder)
        if training:  # its settings made the guides, so they set an evaluation of it apart too
            config = {group: training.config.get(group) for group in TRAINING_GROUPS} | config
            if budget := training.config.get("spending", {}).get("max_episodes"):
                config["spending"] = {**config.get("spending", {}), "max_episodes": budget}
        # Two agents may have one name, and differ only in their code or in the data that it holds.
        code = {f"{key}.version": source[:8] for key, source in world_sources(read_sources(folder)).items()}
        run = Run(folder, results, config, flattened(config) | code, outcomes, _learned_from(config, training))
        require(all(run.suite), f"{folder / RESULTS} names no environment or no split")
    except (AttributeError, KeyError, TypeError) as error:
        raise MempiError(f"{folder} has a missing or wrong field in its results: {first_line(error)}") from error
    return run


def _learned_from(config: Mapping[str, Any], training: TrainingRecord | None) -> dict[str, Any]:
    """What tells two comparisons with equal settings and seeds apart: the run, bank or guides behind their rows."""
    origin = {f"memory.{name}.path": node["path"] for name, node in config["memory"].items() if "path" in node}
    if training:
        origin["the seed of its run"] = training.config["seed"]
    elif config.get("run"):
        origin["run"] = config["run"]
    if config.get("bank"):
        origin["bank"] = config["bank"]
    return origin


def _require_same_row(name: str, first: Run, second: Run) -> None:
    """Of two rows for one memory and seed only the first is kept, so the second must be a repeat of it."""
    both = f"{first.folder} and {second.folder} both hold {name} with seed {first.results['seed']}"
    for key in first.learned_from.keys() & second.learned_from.keys():
        require(
            first.learned_from[key] == second.learned_from[key],
            f"{both}, but differ in {key}. Evaluate each with a seed of its own, or drop one",
        )
    first_plays = first.first_plays(name)
    second_plays = second.first_plays(name)
    shared_tasks = first_plays.keys() & second_plays.keys()
    require(shared_tasks, f"{both}, on different tasks; drop one")
    require(all(first_plays[task] == second_plays[task] for task in shared_tasks), f"{both}, and disagree; drop one")


def _swept(run: Run, peers: Sequence[Run], swept: Mapping[Path, Mapping[str, Any]]) -> dict[str, Any]:
    """The run's swept options, without those that its suite's name already says."""
    own = swept[run.folder]
    return {key: value for key, value in own.items() if any(swept[peer.folder].get(key) != value for peer in peers)}


def _varied(run: Run, peers: Sequence[Run]) -> dict[str, Any]:
    """The options that runs of a suite disagree on. One that merely follows another is not named."""
    varied = {}
    seen = []
    for key in sorted(run.options, key=lambda key: (key.count("."), key)):
        values = [repr(peer.options.get(key)) for peer in peers if key in peer.options]
        setting = key not in NOT_SETTINGS and not key.endswith(".path")
        differs = setting and len(set(values)) > 1 and values not in seen
        if differs and not is_incidental(run.config, key, are_trusted=False):
            varied[key] = run.options[key]
            seen.append(values)
    return varied


def _section(
    runs: Sequence[Run], title: str, varied: Mapping[str, Any], baselines: Sequence[str]
) -> tuple[Setting, list[str]]:
    """Runs that differ only in their seed or their memories, pooled, and the verdict on them."""
    played: dict[str, dict[int, tuple[Run, Row]]] = defaultdict(dict)
    for run in runs:
        for row in run.results["results"]:
            name = row["memory"]
            seed = run.results["seed"]
            first, _ = played[name].setdefault(seed, (run, row))
            if first is not run:
                _require_same_row(name, first, run)
    outcomes = [outcome for run in runs for outcome in run.outcomes if played[outcome.name][outcome.seed][0] is run]
    paired = pair(outcomes, list(played))
    seeds = paired.seeds
    require(seeds, f"no seed of {runs[0].suite[0]} was played by all of {', '.join(played)}")
    left = sorted({seed for by_seed in played.values() for seed in by_seed} - set(seeds))
    if left:
        runs[0].results["notes"].append(f"Seeds {left} were not played by every memory and are left out.")
    require(paired.tasks, f"the runs on {runs[0].suite[0]} have no task in common")
    sizes = {"tasks": len(paired.tasks), "seeds": len(seeds)}
    rows = [
        {"memory": name, **sizes, **_pooled([by_seed[seed][1] for seed in seeds])} for name, by_seed in played.items()
    ]
    add_intervals(rows, paired, baselines)
    failed = [name for run in runs for name in run.results.get("failed", {}) if name not in played]
    sentences = verdict(rows, paired.successes, failed, scores=paired.scores)
    unchanged = [seed for seed, (_, row) in sorted(played.get(STAGE_TWO, {}).items()) if row.get("guide_step") == 0]
    if unchanged:
        sentences.insert(0, f"With seeds {unchanged} the exported guide is step 0's, so Stage 2 added nothing there.")
    folders = list({run.results["seed"]: run.folder for run in runs if run.results["seed"] in seeds}.values())
    by_memory = dict(zip(played, rows, strict=True))
    return Setting(title, runs[0].suite, varied, by_memory, paired, folders), sentences


def _pooled(rows: Sequence[Row]) -> Row:
    def averaged(records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Row:
        found = {key: mean(r[key] for r in records if isinstance(r.get(key), int | float)) for key in keys}
        return {key: value for key, value in found.items() if value is not None}

    pooled = averaged(rows, AVERAGED) | {key: sum(row.get(key, 0) for row in rows) for key in SUMMED}
    for key in (key for key in FIT_COSTS if any(key in row for row in rows)):
        known = all(row.get(key) is not None for row in rows)
        pooled[key] = mean(row[key] for row in rows) if known else None
    pooled |= {"attempt_budget": rows[0].get("attempt_budget", 1), "mode": rows[0].get("mode")}
    pooled["servable"] = all(row.get("servable") for row in rows)
    pooled["caveat"] = next((row["caveat"] for row in rows if row.get("caveat")), None)
    pooled["measures"] = averaged([row.get("measures", {}) for row in rows], list(rows[0].get("measures", {})))
    pooled["by_kind"] = {
        kind: averaged([row.get("by_kind", {}).get(kind, {}) for row in rows], list(cell))
        for kind, cell in rows[0].get("by_kind", {}).items()
    }
    return pooled


def _means(rows: Sequence[Row], suites: int) -> list[Row]:
    """A row for each memory that played every suite."""
    means = []
    for name in dict.fromkeys(row["memory"] for row in rows):
        parts = [row for row in rows if row["memory"] == name]
        if len(parts) < suites:
            continue
        found = intervals.average([intervals.Estimate(row["success"], *row["interval"]) for row in parts], 0.0)
        row = {"suite": MEAN, "memory": name, "tasks": sum(part["tasks"] for part in parts), **_pooled(parts)}
        row |= {"success": found.mean, "interval": [found.low, found.high], "versus": None, "by_kind": {}}
        tests = [part["versus"] for part in parts]
        if all(tests) and len({test["baseline"] for test in tests}) == 1:
            found = intervals.average([intervals.Estimate(t["difference"], *t["interval"]) for t in tests], -1.0)
            row["versus"] = {**tests[0], "difference": found.mean, "interval": [found.low, found.high], "p": found.p}
            row["versus"] |= {key: sum(test[key] for test in tests) for key in ("helped", "harmed")}
        means.append(row)
    return means
