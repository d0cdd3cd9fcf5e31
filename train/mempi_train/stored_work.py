"""Whether the work in a run's folder still stands, given the options and the user's code and data as they are now."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.errors import require
from mempi.runtime.run_folder import (
    BANK,
    CONFIG,
    FORMAT,
    RESULTS,
    SOURCES,
    STAGES,
    TABLE_FILES,
    TRAINING_FILES,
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
from mempi_configs.fingerprints import passed_keys
from mempi_configs.keys import changed_options
from mempi_configs.schema import TrainConfig
from mempi_train.extending import STEPS, extend, is_longer, start_from, steps_of

log = logging.getLogger(__name__)

# These may change in a finished run's folder, and only the comparison is made again.
COMPARISON_KEYS = ("memories", "memory", "split", "tokenizer", "eval_agent", "compare", "llm", "memory_models")
LOG_READER = 2  # raised whenever the same logs and options would give another bank
START_AFRESH = "Choose another output_dir, or give fresh=true to start afresh in this one"
UNSEEN = "mempi cannot see a change to the model behind an endpoint, to a library, or to files that your code opens"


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

    def admit(self) -> dict[str, str]:
        """Refuses a change that stored work depends on, and sets aside a table that is out of date. Hold the lock.

        Returns the fingerprints by which the work is keyed.
        """
        config = self._config
        folder = self._folder
        self._record = self._read()
        if config.fresh:
            self._start_afresh()
        options = changed_options(folder, asdict(config))
        refused = list(filter(self._has_shaped_work, options))
        extends = refused == [STEPS] and is_longer(config, folder)
        if not extends:
            refuse_other_settings(folder, refused, self._way_forward(refused))
        pinned = {key: self._record["sources"][key] for key in self._changed("sources") if self._has_shaped_work(key)}
        require(
            config.keep_work or not (pinned and has_work(folder)),
            f"the code or data of {', '.join(pinned)} changed since the run in {folder} began. {START_AFRESH}. "
            "If the episodes that it has played still stand, keep_work=true goes on from them",
        )
        if has_work(folder):
            log.info("going on from the work in %s; fresh=true would start afresh. %s", folder, UNSEEN)
        if extends and self._reaches_stage_two:
            extend(config, folder)
        recorded = asdict(config)
        if extends and not self._reaches_stage_two:
            recorded["algo"]["steps"] = steps_of(folder)
        if self._leaves_table():
            recorded |= self._options_of_table()
        else:
            self._retire_stale_table(options)
            self._record["compared"] = self._sources
        sources = {**self._sources, **(pinned if config.keep_work else {})}
        self._update(sources=sources)
        record_run(folder, recorded)
        return sources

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
        passed = [key for key in passed_keys(self._config) if key.split(".")[0] in COMPARISON_KEYS]
        causes = [*changed, *self._changed("compared"), *passed]
        if not (folder / "guide").exists():
            causes.append("a new guide")
        if causes and (folder / RESULTS).exists():
            log.info("comparing again, because of %s", ", ".join(causes[:6]))
            keep_table(folder)
            for path in existing(folder, TABLE_FILES):
                path.unlink()

    def _way_forward(self, refused: Sequence[str]) -> str:
        if not all(key.startswith("algo.") for key in refused):
            return START_AFRESH
        rule = f"Of Stage 2's options only {STEPS} may change, and only upwards"
        return f"{rule}. {START_AFRESH}. {start_from(self._folder)}"

    def _has_shaped_work(self, key: str) -> bool:
        """An option may be corrected until the stage that it shapes has left something."""
        group = key.split(".")[0]
        began_stage_two = (self._folder / "guide").exists() or any(self._folder.glob("checkpoints/step-*"))
        if group in ("hinter", "collect"):
            return (self._folder / BANK).exists()
        if group == "algo":
            return began_stage_two
        if group in ("guide", "distill") and key != "guide.prompt.screenshot":
            return began_stage_two or (self._folder / "distilled").exists()
        return group not in COMPARISON_KEYS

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
