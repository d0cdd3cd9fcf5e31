"""Turns the environment configs into one suite: hosted in workers or not, screened, sampled and mixed."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any

import mempi
from mempi.errors import require
from mempi.rollout.gym.remote_suite import RemoteSuite
from mempi.rollout.gym.screening import screen
from mempi.rollout.mixture import Mixture
from mempi.utils.files import read_json, write_json
from mempi.utils.seeding import digest
from mempi.utils.spending import Meter
from mempi_configs.plugins import bind, build
from mempi_configs.schema import Hosting, Plugin, RunConfig
from mempi_eval.identity import identity

log = logging.getLogger(__name__)

FORMAT = 1
HOSTING = tuple(each.name for each in fields(Hosting))


class Subset:
    """A suite cut down to a fixed sample of each split, without the tasks that are `unfit`."""

    def __init__(self, whole: Any, limits: Mapping[str, int | None], hosting: Hosting) -> None:
        self.whole = whole
        self._limits = limits
        self.collect_source = hosting.collect_source
        self.remember_steps = hosting.remember_steps
        self.unfit: dict[str, str] = {}
        self._digest = cache(digest)

    def task_ids(self, split: str) -> list[str]:
        if split == "all" and any(self._limits.values()):
            return [task_id for part in self._limits for task_id in self.task_ids(part)]
        ids = [each for each in self.whole.task_ids(split) if each not in self.unfit]
        limit = self._limits.get(split)
        sample = sorted(ids, key=self._digest)[:limit] if limit else ids
        return sorted(sample, key=ids.index) if getattr(self.whole, "is_stream", False) else sample

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)


@contextmanager
def open_suite(config: RunConfig, splits: Sequence[str], ranks: int = 1, meter: Meter | None = None) -> Iterator[Any]:
    with ExitStack() as stack:
        parts = {}
        weights = {}
        for key, node in {"": config.env, **config.mix}.items():
            label = f"mix.{key}" if key else "env"
            require(isinstance(node, dict), f"{label} must be an environment, as in +env@{label}=miniwob")
            hosting = build(
                label, {"_target_": "mempi_configs.schema.Hosting", **{k: node[k] for k in HOSTING if k in node}}
            )
            spec = {name: value for name, value in node.items() if name not in HOSTING}
            part = Subset(_host(label, spec, hosting, stack, ranks, meter), asdict(config.max_tasks), hosting)
            for split in splits:
                require(part.task_ids(split), f"the {split} split of {part.name} has no tasks")
            if hasattr(part, "check"):
                part.check()
            if hosting.screen and getattr(part, "needs_screening", False):
                _screen(part, splits, spec, config)
            name = key or part.name
            require(name not in parts and ":" not in name, f"give {label} another name")
            parts[name] = part
            weights[name] = hosting.weight
        yield Mixture(parts, weights) if config.mix else part


def left_out(suite: Any, split: str) -> dict[str, str]:
    """The split's unfit tasks, each with the reason."""
    if isinstance(suite, Mixture):
        return {f"{name}:{i}": why for name, part in suite.parts.items() for i, why in left_out(part, split).items()}
    unfit = suite.unfit if isinstance(suite, Subset) else {}
    return {task_id: unfit[task_id] for task_id in every_task(suite, split) if task_id in unfit}


def every_task(suite: Any, split: str) -> list[str]:
    """The split before any sampling or screening."""
    if isinstance(suite, Mixture):
        return [f"{name}:{task_id}" for name, part in suite.parts.items() for task_id in every_task(part, split)]
    return list(getattr(suite, "whole", suite).task_ids(split))


def _host(label: str, spec: Plugin, hosting: Hosting, stack: ExitStack, ranks: int, meter: Meter | None) -> Any:
    workers = max(hosting.workers, bool(hosting.python))
    if not workers:
        return build(label, spec, workers=ranks, meter=meter)
    # Another interpreter may have modules that this one lacks; mempi's own can be checked here all the same.
    importable = not hosting.python or str(spec.get("_target_")).startswith("mempi")
    if importable and "workers" in bind(label, spec, workers=workers).keywords:
        spec = {**spec, "workers": workers * ranks}  # for a suite that must refuse unsafe parallelism
    return stack.enter_context(closing(RemoteSuite(spec, workers, hosting.python, hosting.timeout)))


def _screen(part: Subset, splits: Sequence[str], spec: Plugin, config: RunConfig) -> None:
    key = digest(mempi.__version__, identity(spec), part.fingerprint() if hasattr(part, "fingerprint") else None)
    path = Path(config.stage_dir, f"screened-{part.name}-{key[:12]}.json")
    verdicts = read_json(path, FORMAT)["tasks"] if path.exists() else {}
    seen = set(verdicts)
    while True:  # a sample is topped up for each task that drops out of it
        part.unfit = {task_id: reason for task_id, reason in verdicts.items() if reason}
        new = sorted({task_id for split in splits for task_id in part.task_ids(split)} - seen)
        if not new:
            break
        log.info("screening %d tasks of %s", len(new), part.name)
        verdicts |= screen(part, new, config.rollout.batch_size)
        seen.update(new)
        write_json(path, {"format": FORMAT, "tasks": verdicts})
    if part.unfit:
        log.warning("%d tasks of %s cannot be graded here and are left out; see %s", len(part.unfit), part.name, path)
    for split in splits:
        require(part.task_ids(split), f"no task in the {split} split of {part.name} can be graded here; see {path}")
