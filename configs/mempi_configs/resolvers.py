"""Functions that the YAML files call in their interpolations."""

import os
from contextlib import suppress
from pathlib import Path

import yaml
from omegaconf import OmegaConf


def base_model_of(run: object, default: str) -> str:
    """The model that a training run's guide is built on."""
    with suppress(KeyError, OSError, TypeError, yaml.YAMLError):
        return str(yaml.safe_load(Path(str(run), "config.yaml").read_bytes())["guide"]["model"])
    return default


def if_equal(first: object, second: object, then: object, otherwise: object) -> object:
    return then if first == second else otherwise


def workers_for(requests: object) -> int:
    """Four, or for an agent that takes more `requests` at once, as many as that, up to two for each core."""
    return max(min(requests if isinstance(requests, int) else 0, 2 * (os.cpu_count() or 1)), 4)


def register_resolvers() -> None:
    for resolver in (base_model_of, if_equal, workers_for):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
