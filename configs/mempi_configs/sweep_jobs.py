"""What a Hydra sweep varies, and the names that this gives to the sweep and to each of its jobs."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from mempi.errors import require
from mempi.runtime.run_folder import CONFIG, FORMAT, SWEEP
from mempi.utils.files import read_json, write_json
from mempi.utils.secret_options import without_secrets
from mempi.utils.seeding import digest

POOLED = ("seed", "memories")  # jobs that differ only in these have one setting
MAX_NAME_CHARS = 100


@dataclass(frozen=True)
class SweepJob:
    """One run of a sweep. `options` has its values of the swept keys, and is empty for the sweep's own table."""

    group: str  # the sweep's name
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Such as `reward.length_weight=0.1 seed=0`."""
        return described(self.options) or "table"

    @property
    def setting(self) -> dict[str, Any]:
        """The options without those that the table pools over."""
        return {key: value for key, value in self.options.items() if key not in POOLED}

    @property
    def folder_name(self) -> str:
        """The name without the characters that a shell or Hydra would want quoted."""
        plain = "-".join(f"{key}_{value}" for key, value in _shortened(self.options).items())
        safe = _safe(plain)
        return safe if safe == plain else f"{safe}-{digest(plain)[:6]}"

    def write(self, folder: Path) -> None:
        """Notes in a run's folder that it is this job."""
        write_json(folder / SWEEP, {"format": FORMAT, "group": self.group, "options": dict(self.options)})

    @classmethod
    def read(cls, folder: Path) -> "SweepJob | None":
        """The job that the folder's run last was, if any."""
        if not (folder / SWEEP).is_file():
            return None
        record = read_json(folder / SWEEP, FORMAT)
        is_sound = isinstance(record.get("group"), str) and isinstance(record.get("options"), dict)
        require(is_sound, f"{folder / SWEEP} has a missing or wrong field; delete it")
        return cls(record["group"], record["options"])


@dataclass(frozen=True)
class Sweep:
    """A `--multirun` that varies something."""

    name: str  # the same for other values of the same keys, so that more seeds join the same group
    keys: tuple[str, ...]
    output_dir: str | None  # one that all jobs were given, and under which each gets a folder

    @classmethod
    def of(cls, config: DictConfig, command: str, is_incidental: Callable[[str], bool]) -> "Sweep | None":
        """From the config that Hydra composes before the jobs'. None if there is only one job.

        An option that `is_incidental` does not go into the sweep's name.
        """
        from_file = OmegaConf.select(config, "hydra.sweeper.params") or {}
        given = _by_key([*(f"{key}={value}" for key, value in from_file.items()), *unresolved_overrides(config.hydra)])
        keys = tuple(sorted((key for key, each in given.items() if each.is_sweep_override()), key=POOLED.__contains__))
        if not keys:
            return None
        shaping = [key for key in given if key not in keys and not is_incidental(key)]
        fixed = {key: _shown(key, given[key].value()) for key in shaping}
        mark = digest(command, sorted(keys), sorted(map(repr, fixed.items())))[:6]
        name = _safe("-".join(_shortened(dict.fromkeys(keys))))
        varies = "output_dir" in keys or OmegaConf.is_interpolation(config, "output_dir")
        shared = None if varies else config.output_dir
        # A run that is already in that very folder goes on there.
        return cls(f"{name}-{mark}", keys, shared if shared and not Path(shared, CONFIG).exists() else None)

    def job(self, overrides: Sequence[str]) -> SweepJob:
        """The job that has these overrides."""
        given = _by_key(overrides)
        return SweepJob(self.name, {key: _shown(key, given[key].value()) for key in self.keys if key in given})


# Hydra calls a job with its config alone, so the callback that knows the sweep leaves it here.
CURRENT_SWEEP = ContextVar[Sweep | None]("sweep", default=None)


def unresolved_overrides(hydra_config: Any) -> list[str]:
    """The command line's options as they were typed. With `${…}` filled in, they might no longer parse."""
    return list(OmegaConf.to_container(hydra_config.overrides.task, resolve=False))  # type: ignore[arg-type]


def described(options: Mapping[str, Any]) -> str:
    """Options as `key=value`, with the keys shortened, and `null` as the command line has it."""
    return " ".join(f"{key}={'null' if value is None else value}" for key, value in _shortened(options).items())


def _shortened(options: Mapping[str, Any]) -> dict[str, Any]:
    """With the last two parts of each dotted key, if those tell the keys apart."""
    short = {".".join(key.split(".")[-2:]): value for key, value in options.items()}
    return short if len(short) == len(options) else dict(options)


def _by_key(overrides: Sequence[str]) -> dict[str, Override]:
    return {each.get_key_element().lstrip("+"): each for each in OverridesParser.create().parse_overrides([*overrides])}


def _shown(key: str, value: Any) -> Any:
    return next(iter(without_secrets({key.rpartition(".")[2]: value}).values()))


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:MAX_NAME_CHARS]
