"""Turns the environment configs into one suite: hosted in workers or not, screened, sampled and mixed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import mempi
from mempi.errors import require
from mempi.rollout.gym.remote_suite import RemoteSuite
from mempi.rollout.gym.screening import screen
from mempi.rollout.mixture import Mixture
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.ray.suite import RaySuite
from mempi.rollout.subset import Subset
from mempi.utils.files import read_json, write_json
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.clusters import open_cluster
from mempi_configs.keys import identity
from mempi_configs.plugins import Passed, bind, build, target_of
from mempi_configs.schema import Hosting, Plugin, RunConfig

log = logging.getLogger(__name__)

FORMAT = 1
HOSTING = tuple(each.name for each in fields(Hosting))


@contextmanager
def open_suite(
    config: RunConfig, splits: Sequence[str], ranks: int = 1, meter: SpendingMeter | None = None
) -> Iterator[Any]:
    """Refuses a suite that has no tasks in one of `splits`. `ranks` says how many processes open it."""
    _require_workers_for_ray(config)
    with open_cluster(config.rollout) as cluster, ExitStack() as stack:
        parts = {}
        weights = {}
        for key, node in {"": config.env, **config.mix}.items():
            label = f"mix.{key}" if key else "env"
            require(isinstance(node, dict), f"{label} must be an environment, as in +env@{label}=miniwob")
            hosting = build(
                label, {"_target_": "mempi_configs.schema.Hosting", **{k: node[k] for k in HOSTING if k in node}}
            )
            spec = {name: value for name, value in node.items() if name not in HOSTING}
            whole = _host(label, spec, hosting, stack, ranks, meter, cluster)
            part = Subset(whole, asdict(config.max_tasks), hosting.collect_source, hosting.remember_steps)
            require_tasks(part, splits)
            part.check()
            if hosting.screen and part.needs_screening:
                _screen(part, splits, spec, config)
            name = key or part.name
            require(name not in parts and ":" not in name, f"give {label} another name")
            parts[name] = part
            weights[name] = hosting.weight
        yield Mixture(parts, weights) if config.mix else part


def require_tasks(suite: Any, splits: Sequence[str], advice: str = "") -> None:
    """Each of the splits has a task."""
    for split in splits:
        require(suite.task_ids(split), f"the {split} split of {suite.name} has no tasks{advice}")


def _require_workers_for_ray(config: RunConfig) -> None:
    nodes = [node for node in (config.env, *config.mix.values()) if isinstance(node, dict)]
    require(
        config.rollout.executor != "ray" or any(node.get("workers") or node.get("python") for node in nodes),
        "rollout.executor=ray moves an environment's workers to the cluster, and this one has none; give env.workers=8",
    )


def _host(
    label: str,
    spec: Plugin,
    hosting: Hosting,
    stack: ExitStack,
    ranks: int,
    meter: SpendingMeter | None,
    cluster: Cluster | None,
) -> Any:
    workers = max(hosting.workers, bool(hosting.python))
    if not workers:
        return build(label, spec, workers=ranks, meter=meter)
    require(not isinstance(spec.get("_target_"), Passed), f"{label} was passed as an object, so it can have no workers")
    # Another interpreter may have modules that this one lacks; mempi's own can be checked here all the same.
    importable = not hosting.python or str(spec.get("_target_")).startswith("mempi")
    if importable and "workers" in bind(label, spec, workers=workers).keywords:
        spec = {**spec, "workers": workers * ranks}  # for a suite that must refuse unsafe parallelism
    hosted = partial(RaySuite, cluster) if cluster else RemoteSuite
    remote = stack.enter_context(closing(hosted(spec, workers, hosting.python, hosting.timeout)))
    wrap = getattr(target_of(label, spec), "wrap_remote", None) if importable else None  # as WebArena's replicas do
    return stack.enter_context(wrap(remote, ranks)) if wrap else remote


def _screen(part: Subset, splits: Sequence[str], spec: Plugin, config: RunConfig) -> None:
    key = digest(mempi.__version__, identity({"env": spec}), part.fingerprint())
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
