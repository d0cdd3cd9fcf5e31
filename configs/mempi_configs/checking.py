"""From what Hydra composed to a typed config that has been checked."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mempi.errors import MempiError, first_line, require
from mempi.runtime.run_folder import STAGES
from mempi_configs.builders.rollouts import check_own_loop
from mempi_configs.builders.suites import HOSTING
from mempi_configs.plugins import Passed, is_instance, is_own_loop, takes, target_of
from mempi_configs.schema import AlgoConfig, RunConfig, TrainConfig

log = logging.getLogger(__name__)


def checked(raw: DictConfig, given: Collection[str] = (), passed: Mapping[str, Passed] | None = None) -> Any:
    """`given` has the dotted keys that the user set, and `passed` the objects that go in at theirs."""
    try:
        missing = sorted(OmegaConf.missing_keys(raw))
        require(not missing, f"give a value for {', '.join(missing)}")
        config: Any = OmegaConf.to_object(raw)
    except OmegaConfBaseException as error:
        raise MempiError(f"{error.full_key}: {first_line(error)}") from error
    if not isinstance(config, RunConfig):
        return config
    for key, value in (passed or {}).items():
        node, name = _parent(config, key)
        require(node.get(name) == value, f"{key.removesuffix('._target_')} is given both as an object and an option")
        node[name] = value
    _take_unknown_keys(config)
    for key in given:
        if key.endswith("._target_"):
            _drop_built_in_options(config, key, given)
    if isinstance(config, TrainConfig):
        config.algo.settle({key.removeprefix("algo.") for key in given if key.startswith("algo.")})
    config.check()
    if config.rollout.executor == "ray":  # so that the workers and the rate limits are the run's, and not each rank's
        config.distributed.players = config.distributed.players or 1
    if is_own_loop(config.env):
        check_own_loop(config, given)
        config.agent = {}
    if is_own_loop(config.env) and config.output_dir and config.stage_dir == RunConfig.stage_dir:
        # Much of such an agent cannot be fingerprinted, so another output_dir must mean other episodes.
        config.stage_dir = config.stage_dir if "stage_dir" in given else str(Path(config.output_dir, STAGES))
    vars(config).update(composed=True, given=frozenset(given))
    return config


def given_keys(overrides: Sequence[str]) -> set[str]:
    """The dotted keys and config groups that these command-line options set."""
    keys = set[str]()
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        keys.update(_keys(override.package or override.key_or_group, override.value()))
    return keys


def _keys(key: str, value: object) -> Iterator[str]:
    yield key
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _keys(f"{key}.{name}", inner)


def _parent(config: Any, key: str) -> tuple[dict[str, Any], str]:
    """The dictionary that holds a dotted key, and the key's name in it."""
    *path, name = key.split(".")
    node = vars(config)
    for step in path:
        child = node.get(step)
        node = vars(child) if is_dataclass(child) else child if isinstance(child, dict) else {}
    return node, name


def _take_unknown_keys(config: Any, prefix: str = "") -> None:
    """`+` adds any key to a typed node. Under `algo` it is an option of the user's algorithm."""
    known = {each.name for each in fields(config)}
    for name, value in list(vars(config).items()):
        if is_dataclass(value):
            _take_unknown_keys(value, f"{prefix}{name}.")
        elif name not in known and isinstance(config, AlgoConfig) and config._target_:
            config.options[name] = vars(config).pop(name)
        elif name not in known and prefix:  # a new key at the top may be there to be interpolated
            log.warning("%s%s is not an option, and has no effect", prefix, name)


def _drop_built_in_options(config: RunConfig, key: str, given: Collection[str]) -> None:
    """Another `_target_` keeps only those of the built-in one's options that it takes."""
    label = key.removesuffix("._target_")
    node, _ = _parent(config, key)
    if label == "algo" or not node.get("_target_") or node.get("python"):
        return
    hosts = label == "env" or label.startswith("mix.")
    kept = {"_target_", *(HOSTING if hosts else ())}
    inherited = [name for name in node if name not in kept and f"{label}.{name}" not in given]
    with suppress(MempiError, TypeError, ValueError):  # building it will say what is wrong with the target
        for name in inherited:
            if is_instance(node) or not takes(target_of(label, node), name):
                del node[name]
