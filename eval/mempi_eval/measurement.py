"""Whether an evaluation adds to the one in its folder, or measures everything again."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from mempi.runtime.run_folder import EPISODE_TABLE, FORMAT
from mempi.utils.files import read_json, write_json
from mempi.utils.seeding import digest
from mempi_configs.keys import identity, world_key
from mempi_configs.schema import EvalConfig

log = logging.getLogger(__name__)

RECORD = "measurement.json"


class Measurement:
    """A command that adds memories or tasks, or goes on after an interruption, plays only what is new.

    Repeating a finished command can only mean that something changed which mempi cannot see, such as the model behind
    an endpoint. So that plays every episode anew, as `fresh=true` does. The earlier ones stay in the table.
    """

    def __init__(self, folder: Path, config: EvalConfig, sources: Mapping[str, str]) -> None:
        self._path = folder / EPISODE_TABLE / RECORD
        self._command = digest(identity({**asdict(config), "spending": None}), sources)
        self._is_fresh = config.fresh
        earlier = read_json(self._path, FORMAT) if self._path.is_file() else {"number": 0}
        is_repeated = earlier.get("finished") and earlier["command"] == self._command
        resumes_a_fresh_one = earlier.get("fresh") and not earlier["finished"]
        self.is_new = bool(is_repeated or (config.fresh and not resumes_a_fresh_one))
        self._number = earlier["number"] + self.is_new
        self._first_world_key = world_key(config, sources)
        if self._path.is_file() and not self.is_new:
            log.info("going on from the episodes in %s; fresh=true would play them all again", folder)

    @property
    def world_key(self) -> str:
        """Under which this measurement's episodes are kept."""
        return digest(self._first_world_key, self._number)[:12]

    def begin(self) -> None:
        """Call it before any episode is played."""
        self._write(finished=False)

    def finish(self) -> None:
        """Call it once every memory has its row."""
        self._write(finished=True)

    def _write(self, finished: bool) -> None:
        record = {"number": self._number, "command": self._command, "fresh": self._is_fresh, "finished": finished}
        write_json(self._path, {"format": FORMAT, **record})
