"""What `fresh=true` takes out of a config."""

from copy import copy
from typing import TypeVar

from mempi_configs.schema import RunConfig

Config = TypeVar("Config", bound=RunConfig)

CACHING_MODELS = ("agent", "eval_agent", "llm")


def without_caches(config: Config) -> Config:
    """A copy whose built-in models open no `cache` file, which stays as it is for the other runs that share it."""
    config = copy(config)
    for key in CACHING_MODELS:
        node = getattr(config, key, None)
        if node and node.get("cache") and str(node["_target_"]).startswith("mempi."):
            setattr(config, key, {**node, "cache": None})
    return config
