"""Whether the work in a run's folder still stands, given the options and the user's code and data as they are now."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mempi.errors import require
from mempi.rollout.suite import BaseSuite
from mempi.runtime.migrate import predates_table_learner
from mempi.runtime.run_folder import (
    BANK,
    CONFIG,
    FORMAT,
    RESULTS,
    SOURCES,
    STAGES,
    TABLE_FILES,
    TRAINING_FILES,
    TRAINING_WORK,
    WANDB,
    existing,
    has_work,
    keep_table,
    move_aside,
    read_config,
    record_run,
    refuse_other_settings,
)
from mempi.runtime.stage_cache import stages_in
from mempi.utils.files import read_json, write_json
from mempi_configs.builders.ledgers import task_keys
from mempi_configs.fingerprints import passed_keys
from mempi_configs.keys import changed_options
from mempi_configs.schema import TrainConfig
from mempi_train.extending import STEPS, extend, is_longer, start_from, steps_of
from mempi_train.planning.planner import Action, RunPlan

log = logging.getLogger(__name__)

# These may change in a finished run's folder, and only the comparison is made again.
COMPARISON_KEYS = ("memories", "memory", "split", "tokenizer", "eval_agent", "compare", "llm", "memory_models")
LOG_READER = 3  # raised whenever the same logs and options would give another bank
START_AFRESH = "Choose another output_dir, or give fresh=true to start afresh in this one"
UNSEEN = "mempi cannot see a change to the model behind an endpoint, to a library, or to files that your code opens"


@dataclass(frozen=True)
class Admission:
    """How a command stands to its folder's work."""

    sources: dict[str, str]  # the fingerprints by which the work is keyed
    tasks: dict[str, dict[str, str]]  # by split and id, the key of each task
    added_tasks: dict[str, list[str]]  # by split
    changed_options: list[str]
    has_more_steps: bool


class StoredWork:
    """`sources` are the fingerprints of now. `sources.json` has those that the folder's work was made with."""

    def __init__(self, config: TrainConfig, folder: Path, sources: Mapping[str, str]) -> None:
        self._config = config
        self._folder = folder
        self._sources = dict(sources)
        self._record: dict[str, Any] = self._read()

    @property
    def shares_stages(self) -> bool:
        """A run that began with fresh=true takes nothing from `stage_dir`, even once it is resumed."""
        return not (self._config.fresh or self._record.get("fresh"))

    def admit(self, suite: BaseSuite) -> Admission:
        """Refuses a change that stored work depends on. But for `fresh=true`, it touches nothing. Hold the lock."""
        config = self._config
        folder = self._folder
        self._record = self._read()
        if config.fresh:
            self._start_afresh()
        options = changed_options(folder, asdict(config))
        changed_sources = self._changed("sources")
        tasks = task_keys(suite, self._sources)
        added = self._added_tasks(tasks) if any(map(_chooses_tasks, [*options, *changed_sources])) else None

        def is_refused(key: str) -> bool:
            return self._has_shaped_work(key) and not (added is not None and _chooses_tasks(key))

        refused = list(filter(is_refused, options))
        has_more_steps = refused == [STEPS] and is_longer(config, folder)
        if not has_more_steps:
            refuse_other_settings(folder, refused, self._way_forward(refused))
        pinned = {key: self._record["sources"][key] for key in filter(is_refused, changed_sources)}
        require(
            config.keep_work or not (pinned and has_work(folder)),
            f"the code or data of {', '.join(pinned)} changed since the run in {folder} began. {START_AFRESH}. "
            "If the episodes that it has played still stand, keep_work=true goes on from them",
        )
        require(
            self._reaches_stage_two or not (added and any(added.values()) and (folder / "guide").exists()),
            f"tasks were added to the finished run in {folder}. Leave out pilot and stop_after, so that it "
            "trains on them, or choose another output_dir",
        )
        if has_work(folder):
            log.info("going on from the work in %s; fresh=true would start afresh. %s", folder, UNSEEN)
        sources = {**self._sources, **(pinned if config.keep_work else {})}
        if config.keep_work:
            tasks = self._with_earlier_keys(tasks)
        return Admission(sources, tasks, added or {}, options, has_more_steps)

    @property
    def plan(self) -> RunPlan | None:
        """The plan of the folder's last command. None if there was none, or it was an earlier release's."""
        return RunPlan(**self._record["plan"]) if self._record.get("plan") else None

    def record(self, admission: Admission, plan: RunPlan | None, action: Action) -> None:
        """Sets aside what this command supersedes, and then writes down its options and its plan."""
        config = self._config
        folder = self._folder
        if action == "retrain":
            superseded = existing(folder, (*TABLE_FILES, *reversed(TRAINING_WORK)))
            log.info("training anew on the episodes so far; the earlier guide is in %s", move_aside(folder, superseded))
        elif action == "extend" or (admission.has_more_steps and self._reaches_stage_two):
            extend(config, folder)
        recorded = asdict(config)
        if (folder / CONFIG).exists() and predates_table_learner(stored := read_config(folder / CONFIG)):
            if (folder / "guide").exists():  # those options made it
                recorded["algo"] = stored["algo"]
            elif (folder / "checkpoints").exists():
                log.warning("this run began under an earlier release, and its Stage 2 goes on under today's learner")
        if admission.has_more_steps and not self._reaches_stage_two:
            recorded["algo"]["steps"] = steps_of(folder)
        if self._leaves_table():
            recorded |= self._options_of_table()
        else:
            self._retire_stale_table([key for key in admission.changed_options if not key.startswith("spending.")])
            self._record["compared"] = self._sources
        self._update(sources=admission.sources, tasks=admission.tasks, plan=plan and asdict(plan))
        record_run(folder, recorded)

    def note_plan(self, plan: RunPlan) -> None:
        """Keeps what a stage has added to the plan."""
        self._update(plan=asdict(plan))

    def is_checked(self, endpoint: str) -> bool:
        """Whether `note_checked` was told of it."""
        return endpoint in self._record.get("endpoints", ())

    def note_checked(self, endpoint: str) -> None:
        """An endpoint is checked once for a run, not at every restart."""
        self._update(endpoints=[*self._record.get("endpoints", ()), endpoint])

    def keeps_earlier_bank(self) -> bool:
        """Whether an earlier release's reader made the bank from the logs, so that reading them again would differ.

        If not, the run is marked as reading them in today's way.
        """
        if (self._folder / BANK).exists() and self._record.get("log_reader") != LOG_READER:
            log.info("keeping the bank that an earlier release made from %s", self._config.logs)
            return True
        self._update(log_reader=LOG_READER)
        return False

    def note_finished(self) -> None:
        """From now on, fresh=true starts afresh again."""
        if self._record.get("fresh"):
            self._update(fresh="finished")

    @property
    def _reaches_stage_two(self) -> bool:
        return not (self._config.pilot or self._config.stop_after)

    def _leaves_table(self) -> bool:
        """Whether the folder has a table, and this command neither compares nor trains another guide."""
        if not (self._folder / RESULTS).exists() or not (self._folder / CONFIG).exists():
            return False
        is_trained = (self._folder / "guide").exists()
        return not self._reaches_stage_two or (is_trained and not self._config.compared)

    def _options_of_table(self) -> dict[str, Any]:
        stored = read_config(self._folder / CONFIG)
        return {key: stored[key] for key in COMPARISON_KEYS if key in stored}

    def _retire_stale_table(self, changed: Sequence[str]) -> None:
        """Keeps it in `earlier/` if the options or code have changed, or the guide that it measured is gone."""
        folder = self._folder
        # An object from Python may have any state.
        passed = [key for key in passed_keys(self._config) if is_of_comparison(key)]
        causes = [*changed, *self._changed("compared"), *passed]
        if not (folder / "guide").exists():
            causes.append("a new guide")
        if causes and (folder / RESULTS).exists():
            log.info("comparing again, because of %s", ", ".join(causes[:6]))
            keep_table(folder)
            for path in existing(folder, TABLE_FILES):
                path.unlink()

    def _way_forward(self, refused: Sequence[str]) -> str:
        if refused and all(map(_chooses_tasks, refused)):
            return f"Tasks may be added, but none may be changed, moved to another split or taken away. {START_AFRESH}"
        if not all(key.startswith("algo.") for key in refused):
            return START_AFRESH
        rule = f"Of Stage 2's options only {STEPS} may change, and only upwards"
        return f"{rule}. {START_AFRESH}. {start_from(self._folder)}"

    def _has_shaped_work(self, key: str) -> bool:
        """An option may be corrected until the stage that it shapes has left something."""
        group = key.split(".")[0]
        has_checkpoint = (self._folder / "guide").exists() or any(self._folder.glob("checkpoints/step-*"))
        began_stage_two = has_checkpoint or bool(self.plan and self.plan.replayed_steps)  # those will be replayed
        if group in ("hinter", "collect"):
            return (self._folder / BANK).exists()
        if group == "algo":
            return began_stage_two
        if group in ("guide", "distill") and key != "guide.prompt.screenshot":
            return began_stage_two or (self._folder / "distilled").exists()
        return group not in (*COMPARISON_KEYS, "spending")

    def _added_tasks(self, tasks: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]] | None:
        """Each split's new tasks. None if an earlier one is gone, has changed or has moved to another split."""
        earlier = self._record.get("tasks")
        if not earlier or any(not earlier[split].items() <= tasks[split].items() for split in earlier):
            return None
        return {split: [task_id for task_id in tasks[split] if task_id not in earlier[split]] for split in earlier}

    def _with_earlier_keys(self, tasks: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
        earlier = self._record.get("tasks", {})
        return {
            split: {task_id: earlier.get(split, {}).get(task_id, key) for task_id, key in keys.items()}
            for split, keys in tasks.items()
        }

    def _changed(self, since: str) -> list[str]:
        """Earlier releases kept no fingerprints, and their runs are taken to be unchanged."""
        before = self._record.get(since, {})
        return [key for key, now in self._sources.items() if before.get(key, now) != now]

    def _start_afresh(self) -> None:
        folder = self._folder
        unchanged = not changed_options(folder, asdict(self._config)) and not self._changed("sources")
        if unchanged and self._record.get("fresh") == "unfinished":
            log.warning("an earlier fresh=true in %s did not finish, and this goes on from it", folder)
            return
        tracked = [folder / WANDB] if (folder / WANDB / "id").exists() else []
        if paths := [*stages_in(folder / STAGES), *tracked, *existing(folder, TRAINING_FILES)]:
            config = self._config
            for source in filter(None, (config.guide.checkpoint, config.bank, config.logs)):
                is_moved = any(Path(source).resolve().is_relative_to(path.resolve()) for path in paths)
                require(not is_moved, f"fresh=true would move {source} aside; choose another output_dir")
            log.info("starting afresh; the earlier run is in %s", move_aside(folder, paths))
        self._record = {"fresh": "unfinished"}

    def _read(self) -> dict[str, Any]:
        path = self._folder / SOURCES
        return read_json(path, FORMAT) if path.is_file() else {}

    def _update(self, **fields: Any) -> None:
        self._record |= fields
        write_json(self._folder / SOURCES, {"format": FORMAT, **self._record})


def is_of_comparison(key: str) -> bool:
    """Whether that dotted key shapes the comparison alone, and not the guide."""
    return key.split(".")[0] in COMPARISON_KEYS


def _chooses_tasks(key: str) -> bool:
    return key == "env.tasks" or key.startswith(("env.tasks.", "max_tasks."))
