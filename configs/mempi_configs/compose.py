"""The config of a call from Python: typed defaults, then `config=`, then the objects passed, then `overrides`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from mempi.errors import MempiError, first_line
from mempi_configs.checking import checked, given_keys
from mempi_configs.experiments import check_experiments
from mempi_configs.plugins import Passed
from mempi_configs.schema import ALGORITHMS, RunConfig, register

CALL = "_call"  # the name under which Hydra holds the config so far


def load_config(
    name: str,
    overrides: Sequence[str] = (),
    config: RunConfig | None = None,
    values: Mapping[str, Any] | None = None,
) -> Any:
    """The checked config of `train`, `eval`, `export` or `serve`.

    Only what `config` changes from the defaults is taken from it. `values` are set by dotted key, and may be `Passed`.
    """
    values = {**dict(_changes(config) if config else ()), **(values or {})}
    passed = {key: value for key, value in _leaves(values) if isinstance(value, Passed)}
    with _hydra():
        # Hydra applies all its overrides at once, so those that must come after `values` take a second round.
        first = [each for each in overrides if not values or _chooses_a_group(each)]
        try:
            raw = compose(name, [*_algorithm_group(config), *first])
        except (HydraException, OmegaConfBaseException):
            check_experiments(name, overrides)
            raise
        for key, value in values.items():
            _set(raw, key, value)
        others = [each for each in overrides if each not in first]
        if others:
            ConfigStore.instance().store(CALL, raw)
            raw = compose(CALL, others)
        given = given_keys(overrides) | set(values) | {key for key, _ in _leaves(values)}
    return checked(raw, given, passed)


@contextmanager
def _hydra() -> Iterator[None]:
    """Hydra is one for the process, and the caller may be a Hydra application too."""
    register()
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("mempi_configs", version_base="1.3"):
            yield
    except OmegaConfBaseException as error:
        raise MempiError(f"{error.full_key}: {first_line(error)}") from error
    except HydraException as error:
        said = str(error).partition("Config search path")[0].strip()
        raise MempiError(f"{said}: {first_line(error.__cause__)}" if error.__cause__ else said) from error
    finally:
        GlobalHydra.instance().hydra = callers
        ConfigStore.instance().repo.pop(f"{CALL}.yaml", None)


def _chooses_a_group(override: str) -> bool:
    (parsed,) = OverridesParser.create().parse_overrides([override])
    group = Path(str(files("mempi_configs")), parsed.key_or_group)
    is_group = parsed.key_or_group.startswith("hydra") or any(group.glob("*.yaml"))
    return is_group and not isinstance(parsed.value(), dict)


def _algorithm_group(config: RunConfig | None) -> list[str]:
    chosen = type(getattr(config, "algo", None))
    return [f"algo={name}" for name, kind in ALGORITHMS.items() if kind is chosen and name != "grpo"]


def _changes(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Where a typed config differs from its class's defaults, by dotted key."""
    defaults = type(config)()
    for each in fields(config):
        value = getattr(config, each.name)
        if is_dataclass(value):
            yield from _changes(value, f"{prefix}{each.name}.")
        elif value != getattr(defaults, each.name):
            yield f"{prefix}{each.name}", value


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _set(raw: DictConfig, key: str, value: Any) -> None:
    """A plug-in with its own `_target_` takes the place of the one that is there. Other options are merged in."""
    if isinstance(value, dict) and value and "_target_" not in value:
        for name, inner in value.items():
            _set(raw, f"{key}.{name}", inner)
        return
    with open_dict(raw):
        OmegaConf.update(raw, key, _plain(value), merge=False, force_add=True)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    return str.__str__(str(value)) if isinstance(value, Passed | Path) else value
