"""The folder of a run that is given no `output_dir`."""

import glob
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from mempi.runtime.identity import identity
from mempi.utils.seeding import digest
from mempi_configs.schema import RunConfig

NOT_IN_FIRST_NAMES = ("compare", "corrupt_bank", "llm", "memory_models", "merge")
FIRST_MEMORIES = ("none", "retrieval", "distilled", "mempi", "mempi_forced")
LATER_MEMORIES = ("expert_iteration", "gepa")  # memories=[all] names the folder that it did without them


def folder_for(config: RunConfig, name: str, sources: Mapping[str, str] | None = None) -> Path:
    """`output_dir`, or else `name` with a hash of the options and of the user's `sources`.

    A sweep's job has what sets it apart between the two. The hash alone finds a run again, whatever it was named.
    """
    if config.output_dir:
        return Path(config.output_dir)
    compared = [each for each in config.compared if each in config.memories or each not in LATER_MEMORIES]
    now = {**asdict(config), "memory": {each: config.memory[each] for each in compared}}
    now["sources"] = dict(sources or {})
    # The first release had fewer options, and named a folder by all its memories. Such a run still goes on.
    first = {key: value for key, value in now.items() if key not in NOT_IN_FIRST_NAMES}
    first["memory"] = {
        each: node for each, node in config.memory.items() if each in (*FIRST_MEMORIES, *config.memories)
    }
    named = identity(first), identity(now) | {"corrupt_bank": config.corrupt_bank}  # in every name since release 0.2
    old, new = (Path(f"outputs/{name}-{digest(options)[:10]}") for options in named)
    if old.is_dir() and not (config.corrupt_bank or getattr(config, "merge", None)):
        return old
    mark = new.name.rpartition("-")[2]
    found = [new, *sorted(Path().glob(f"outputs/{glob.escape(name)}-*-{mark}"))]
    job = config.sweep_job
    return next(filter(Path.is_dir, found), Path(f"outputs/{name}-{job.folder_name}-{mark}") if job else new)
