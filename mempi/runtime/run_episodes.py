"""A run folder's episode table, for reading. A run from before there was one gets it by migration."""

from pathlib import Path
from tempfile import TemporaryDirectory

from mempi.episodes.records import PURPOSES, EpisodeRow
from mempi.episodes.table import EpisodeTable
from mempi.errors import require
from mempi.runtime.migrate_episodes import Migration, has_no_table
from mempi.runtime.run_folder import CONFIG, EPISODE_TABLE


class _MigratedTable(EpisodeTable):
    """Lives in a temporary folder, so that reading a run never changes it."""

    def __init__(self, run_folder: Path, validation_tasks: int) -> None:
        self._scratch = TemporaryDirectory(prefix="mempi-episodes-")
        super().__init__(Path(self._scratch.name))
        Migration(run_folder, self, validation_tasks).run()


def table_of(folder: Path, validation_tasks: int = 0) -> EpisodeTable:
    """The table of the run in that folder. `validation_tasks` is explained in `Migration`."""
    return _MigratedTable(folder, validation_tasks) if has_no_table(folder) else EpisodeTable(folder / EPISODE_TABLE)


def read_episodes(folder: str | Path, borrowed: bool = False) -> list[EpisodeRow]:
    """Every episode that a run paid for, once: by purpose and step, and never in the order of their ending.

    `borrowed=True` adds those that it took from `stage_dir`, for which another run paid.
    """
    folder = Path(folder).expanduser()
    is_run = (folder / CONFIG).is_file() or (folder / EPISODE_TABLE).is_dir()
    require(is_run, f"{folder} holds no run; give the output_dir of a training run or of an evaluation")
    rows = [row for row in table_of(folder).episode_rows() if borrowed or not row.borrowed]
    return sorted(rows, key=_order)


def _order(row: EpisodeRow) -> tuple[int, int, str, str, str]:
    return PURPOSES.index(row.purpose), row.step or 0, row.memory or "", row.task_id, row.key
