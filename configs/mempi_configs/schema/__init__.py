"""The typed configs: every option with its default, its meaning and its limits.

The YAML files beside this package choose the plug-ins, and bundle values into experiments.
"""

from dataclasses import asdict
from functools import cache
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from mempi.runtime.distributed.options import DistributedConfig
from mempi_configs.resolvers import register_resolvers
from mempi_configs.schema.algo import AlgoConfig, CoupledConfig, GrpoConfig, PaperConfig, PpoConfig
from mempi_configs.schema.evaluation import ALL, CompareConfig, EvalConfig, MemoryModels, RunConfig
from mempi_configs.schema.export_serve import ExportConfig, FeedbackConfig, ProxyConfig, RecordingConfig, ServeConfig
from mempi_configs.schema.guide import GuideConfig, LoraConfig, PromptConfig
from mempi_configs.schema.rollout import Hosting, Plugin, RolloutConfig, SpendingConfig, TaskLimits
from mempi_configs.schema.training import CheckpointsConfig, CollectConfig, DistillConfig, SamplerConfig, TrainConfig

__all__ = [
    "ALL",
    "AlgoConfig",
    "CheckpointsConfig",
    "CollectConfig",
    "CompareConfig",
    "CoupledConfig",
    "DistillConfig",
    "DistributedConfig",
    "EvalConfig",
    "ExportConfig",
    "FeedbackConfig",
    "GrpoConfig",
    "GuideConfig",
    "Hosting",
    "LoraConfig",
    "MemoryModels",
    "PaperConfig",
    "Plugin",
    "PpoConfig",
    "PromptConfig",
    "ProxyConfig",
    "RecordingConfig",
    "RolloutConfig",
    "RunConfig",
    "SamplerConfig",
    "ServeConfig",
    "SpendingConfig",
    "TaskLimits",
    "TrainConfig",
    "register",
]

ALGORITHMS = {"grpo": GrpoConfig, "paper": PaperConfig, "ppo": PpoConfig, "grpo_coupled": CoupledConfig}


def register() -> None:
    """Makes the dataclasses known to Hydra."""
    register_resolvers()
    _store_schemas(ConfigStore.instance())


@cache
def _store_schemas(store: ConfigStore) -> None:
    store.store("train_schema", TrainConfig(algo=MISSING))  # the algo group says which of them it is
    store.store("eval_schema", EvalConfig)
    store.store("export_schema", ExportConfig)
    store.store("serve_schema", ServeConfig)
    store.store("feedback_schema", FeedbackConfig)
    for name, node in {**ALGORITHMS, "guide": GuideConfig, "distributed": DistributedConfig}.items():
        store.store(name, node, group="schema")
    store.store("papers_choices", _papers_choices(), group="schema")
    # PPO's names for decision=policy and on_policy=true.
    store.store("paper_ppo", {"fit_decision": False, "hindsight": False, "replayed_tasks": 0}, group="schema/ablated")


def _papers_choices() -> dict[str, Any]:
    """The options of every algorithm in which `algo=paper` differs from the usual."""
    paper = asdict(PaperConfig())
    usual = asdict(AlgoConfig(advantage=paper["advantage"]))
    return {name: paper[name] for name in usual if paper[name] != usual[name]}
