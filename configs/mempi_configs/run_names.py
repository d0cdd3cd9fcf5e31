"""The folder of a run that is given no `output_dir`."""

import glob
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.errors import MempiError
from mempi.runtime.run_folder import CONFIG, read_config, read_sources
from mempi.utils.seeding import digest
from mempi_configs.keys import differences, identity
from mempi_configs.schema import RunConfig

OUTPUTS = Path("outputs")


def folder_for(config: RunConfig, name: str, sources: Mapping[str, str] | None = None) -> Path:
    """`output_dir`, or else `name` with a hash of the options and of the user's `sources`.

    A sweep's job has what sets it apart between the two. A run that was begun under another name goes on in the folder
    that it has. That is found by its hash, or by its stored options, since the hash changes when mempi gains an option.
    """
    if config.output_dir:
        return Path(config.output_dir)
    sources = dict(sources or {})
    options = {**asdict(config), "memory": {memory: config.memory[memory] for memory in config.compared}}
    job = config.sweep_job
    # Raising a cap on tokens or cost goes on in the same folder, but a sweep over such caps compares them.
    swept_caps = [value for key, value in job.options.items() if key.startswith("spending.")] if job else []
    mark = digest(identity(options), sources, *swept_caps)[:10]
    begun = [folder for folder in sorted(OUTPUTS.glob(f"{glob.escape(name)}-*")) if folder.is_dir()]
    for folder in begun:
        if folder.name.endswith(f"-{mark}"):
            return folder
    for folder in begun:
        if not swept_caps and _holds_this_run(folder, options, sources):
            return folder
    return OUTPUTS / (f"{name}-{job.folder_name}-{mark}" if job else f"{name}-{mark}")


def _holds_this_run(folder: Path, options: Mapping[str, Any], sources: Mapping[str, str]) -> bool:
    with suppress(MempiError, OSError, KeyError):  # it may hold something else, or a newer mempi's run
        stored = read_config(folder / CONFIG)
        stored_sources = read_sources(folder)
        if stored["output_dir"] or any(stored_sources.get(key) != value for key, value in sources.items()):
            return False
        shared = stored["memory"].keys() & options["memory"].keys()
        before, now = ({**run, "memory": {name: run["memory"][name] for name in shared}} for run in (stored, options))
        return not differences(before, now)
    return False
