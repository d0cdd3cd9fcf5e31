"""Types and limits of the options. Their values, and what they mean, are in the YAML files beside this one."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

from mempi.errors import require
from mempi.types import SPLITS
from mempi_configs.resolvers import register_resolvers

Plugin = dict[str, Any]  # `_target_` and its arguments
ALL = "all"
SOURCES = ("explore", "reference", "auto")


def _limit(config: object, prefix: str, names: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
    rule = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
    for name in names.split():
        value = getattr(config, name)
        fine = value is None or (math.isfinite(value) and low <= value <= high and not (above and value == low))
        require(fine, f"{prefix}{name} must be {rule}, not {value}")


def _choose(name: str, value: str, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


@dataclass
class PromptConfig:
    template: str
    chat: bool
    max_prompt_tokens: int
    max_hint_tokens: int
    screenshot: bool
    screenshot_pixels: int


@dataclass
class LoraConfig:
    enabled: bool
    rank: int
    alpha: float
    modules: list[str]

    def __post_init__(self) -> None:
        _limit(self, "guide.lora.", "rank alpha", 0, above=True)


@dataclass
class GuideConfig:
    model: str
    checkpoint: str | None
    device: str
    dtype: str
    prompt: PromptConfig
    lora: LoraConfig


@dataclass
class CollectConfig:
    source: str | None
    tries: int
    temperature: float
    success_reward: float
    unlabelled: str

    def __post_init__(self) -> None:
        _choose("collect.source", self.source or "auto", SOURCES)
        _choose("collect.unlabelled", self.unlabelled, ("success", "failure"))
        _limit(self, "collect.", "tries temperature success_reward", 0, above=True)


@dataclass
class DistillConfig:
    enabled: bool
    epochs: float
    learning_rate: float
    batch_size: int

    def __post_init__(self) -> None:
        _limit(self, "distill.", "epochs learning_rate batch_size", 0, above=True)


@dataclass
class AlgoConfig:
    steps: int
    tasks_per_step: int
    group_size: int
    focus: float
    temperature: float
    reward: Plugin
    advantage: Plugin
    waive_length_on_failure: bool
    learning_rate: float
    decision_learning_rate: float
    final_rate_share: float
    detach_decision: bool
    kl_weight: float
    entropy_weight: float
    imitation_weight: float
    clip: float
    passes: int
    max_grad_norm: float
    micro_batch_tokens: int
    validate_every: int
    save_every: int

    def __post_init__(self) -> None:
        _limit(self, "algo.", "steps kl_weight entropy_weight imitation_weight decision_learning_rate", 0)
        _limit(self, "algo.", "tasks_per_step group_size passes micro_batch_tokens validate_every save_every", 1)
        _limit(self, "algo.", "temperature learning_rate clip max_grad_norm", 0, above=True)
        _limit(self, "algo.", "final_rate_share", 0, 1)
        _limit(self, "algo.", "focus", 0, 0.99)

    @property
    def fits_decision(self) -> bool:
        """Whether the decision head is fitted directly instead of by policy gradient."""
        return False

    @property
    def abstain_period(self) -> int:
        """A task's abstain branch is played once in this many visits."""
        return 1


@dataclass
class CoupledConfig(AlgoConfig):
    pass


@dataclass
class FittingConfig(AlgoConfig):
    fit_window: int
    fit_penalty: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _limit(self, "algo.", "fit_window fit_penalty", 0, above=True)


@dataclass
class GrpoConfig(FittingConfig):
    decision: str
    abstain_every: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _limit(self, "algo.", "group_size", 2)
        _limit(self, "algo.", "abstain_every", 1)
        _choose("algo.decision", self.decision, ("fit", "policy"))

    @property
    def fits_decision(self) -> bool:
        return self.decision == "fit"

    @property
    def abstain_period(self) -> int:
        return self.abstain_every


@dataclass
class PpoConfig(FittingConfig):
    gate: bool
    decision_floor: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _limit(self, "algo.", "decision_floor", 0, 0.5)


@dataclass
class RolloutConfig:
    batch_size: int
    max_steps: int | None
    retries: int
    max_fault_share: float
    ask_every: int | None
    ask_after_error: bool

    def __post_init__(self) -> None:
        _limit(self, "rollout.", "batch_size max_steps ask_every", 1)
        _limit(self, "rollout.", "retries", 0)
        _limit(self, "rollout.", "max_fault_share", 0, 1)


@dataclass
class SpendingConfig:
    max_cost: float | None
    max_tokens: int | None

    def __post_init__(self) -> None:
        _limit(self, "spending.", "max_cost max_tokens", 0, above=True)


@dataclass
class Hosting:
    """The keys of an environment's config that say how it is run; the others are the suite's own."""

    workers: int = 0
    python: str | None = None
    timeout: float = 120.0
    weight: float = 1.0
    screen: bool = True
    remember_steps: bool = False
    collect_source: str = "explore"
    guide_tokens: int | None = None  # the default of guide.prompt.max_prompt_tokens, where tasks are long

    def __post_init__(self) -> None:
        _choose("env.collect_source", self.collect_source, SOURCES)
        _limit(self, "env.", "workers", 0, 1024)
        _limit(self, "env.", "timeout weight", 0, above=True)


@dataclass
class TaskLimits:
    train: int | None
    validation: int | None
    test: int | None

    def __post_init__(self) -> None:
        _limit(self, "max_tasks.", "train validation test", 1)


@dataclass
class CompareConfig:
    """The defaults serve callers in Python: one attempt, frozen."""

    baselines: list[str] = field(default_factory=list)
    retrying: list[str] = field(default_factory=list)
    attempts: int = 1
    max_tokens: int | None = None
    confidence: float = 0.65
    oracle: bool = False
    online: list[str] = field(default_factory=list)
    online_batch: int = 8
    order: str = "given"
    probe_tasks: int = 0
    samples: int = 1
    sample_temperature: float = 0.8
    fitted: str | None = None

    def __post_init__(self) -> None:
        _limit(self, "compare.", "attempts max_tokens online_batch samples", 1)
        _limit(self, "compare.", "probe_tasks sample_temperature", 0)
        _limit(self, "compare.", "confidence", 0, 1)
        _choose("compare.order", self.order, ("given", "interleaved", "blocks"))
        require(not self.probe_tasks or self.order == "blocks", "compare.probe_tasks needs compare.order=blocks")

    def attempts_for(self, memory: str) -> int:
        return self.attempts if memory in (*self.retrying, "retry") else 1


@dataclass
class DistributedConfig:
    strategy: str = "ddp"
    num_processes: int | None = 1
    num_nodes: int = 1
    node_rank: int = 0
    main_address: str | None = None
    main_port: int | None = None
    players: int | None = None
    timeout: float = 300.0
    gradient_checkpointing: bool = False
    recompute_long_passes: bool = True
    offload: bool = False
    zero: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _choose("distributed.strategy", self.strategy, ("ddp", "zero2", "zero3"))
        _limit(self, "distributed.", "num_processes num_nodes players timeout", 1, 10**6)
        _limit(self, "distributed.", "node_rank", 0, self.num_nodes - 1)
        _limit(self, "distributed.", "main_port", 1, 65535)
        require(self.strategy != "ddp" or not self.offload, "distributed.offload needs distributed=zero2 or zero3")

    @property
    def recomputes_long_passes(self) -> bool:
        """Under ZeRO-3 a recomputed layer is gathered again, so no rank may choose for itself."""
        return self.recompute_long_passes and self.strategy != "zero3"


@dataclass
class CheckpointsConfig:
    keep: int
    distill_every: int

    def __post_init__(self) -> None:
        _limit(self, "checkpoints.", "keep distill_every", 1)


@dataclass
class SamplerConfig:
    engine: str
    gpu_memory_share: float

    def __post_init__(self) -> None:
        _choose("sampler.engine", self.engine, ("guide", "vllm"))
        _limit(self, "sampler.", "gpu_memory_share", 0, 1, above=True)


@dataclass
class MemoryModels:
    small: str
    embedding: str


@dataclass
class RunConfig:
    """What training and evaluation share."""

    env: Plugin
    mix: dict[str, Any]
    agent: Plugin
    memory: dict[str, Any]
    memories: list[str]
    memory_models: MemoryModels
    llm: Any
    compare: CompareConfig
    logger: Plugin
    distributed: DistributedConfig
    split: str
    bank: str | None
    corrupt_bank: float
    tokenizer: str
    rollout: RolloutConfig
    max_tasks: TaskLimits
    spending: SpendingConfig
    seed: int
    output_dir: str | None
    stage_dir: str

    def __post_init__(self) -> None:
        _choose("split", self.split, SPLITS)
        _limit(self, "", "corrupt_bank", 0, 1)
        _limit(self, "", "seed", 0, 2**32 - 1)
        require(len(set(self.memories)) == len(self.memories), "memories names one memory twice")
        for key, names in {"memories": self.memories, "compare.online": self.compare.online}.items():
            for name in names:
                _choose(f"each of {key}", name, (*self.memory, ALL))
        for key in ("baselines", "retrying"):
            for name in getattr(self.compare, key):
                _choose(f"each of compare.{key}", name, tuple(self.memory))
        for name in self.memory:  # it names a folder
            require(
                re.fullmatch(r"\w[\w.+-]*", name), f"a memory's name may hold letters, digits and _.+-, not {name!r}"
            )

    @property
    def compared(self) -> list[str]:
        """The memories to play. One that tries again brings the plain-retry control with it."""
        names = list(self.memory if ALL in self.memories else self.memories)
        controlled = self.compare.attempts > 1 and set(names) & set(self.compare.retrying)
        return [*names, "retry"] if controlled and "retry" in self.memory and "retry" not in names else names


@dataclass
class EvalConfig(RunConfig):
    run: str | None
    merge: list[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.memories, "memories is empty; name at least one, as in memories=[none]")


@dataclass
class TrainConfig(RunConfig):
    hinter: Plugin
    guide: GuideConfig
    distill: DistillConfig
    algo: AlgoConfig
    collect: CollectConfig
    logs: str | None
    eval_agent: Any
    stop_after: str | None
    checkpoints: CheckpointsConfig
    sampler: SamplerConfig
    dry_run: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.bank and self.logs), "give bank= or logs=, not both; a folder of logs may hold tables of hints"
        )
        asks_later = self.rollout.ask_every or self.rollout.ask_after_error
        require(
            not asks_later or self.algo.abstain_period == 1,
            "algo.abstain_every estimates a reward from a task's start, so the guide cannot be asked later",
        )
        _choose("stop_after", self.stop_after or "bank", ("bank", "distill"))


@dataclass
class ExportConfig:
    checkpoint: str
    output_dir: str
    merge: bool
    dtype: str
    device: str
    push_to: str | None
    private: bool

    def __post_init__(self) -> None:
        _choose("dtype", self.dtype, ("float32", "bfloat16"))


@dataclass
class ProxyConfig:
    upstream: str | None
    upstream_key_env: str | None
    task_pattern: str
    template: str
    guide_timeout: float
    upstream_timeout: float

    def __post_init__(self) -> None:
        _limit(self, "proxy.", "guide_timeout upstream_timeout", 0, above=True)


@dataclass
class ServeConfig:
    checkpoint: str
    device: str
    dtype: str
    host: str
    port: int
    api_key_env: str
    max_request_mib: float
    max_batch: int
    proxy: ProxyConfig

    def __post_init__(self) -> None:
        _limit(self, "", "port", 0, 65535)
        _limit(self, "", "max_request_mib max_batch", 0, above=True)


def register() -> None:
    register_resolvers()
    store = ConfigStore.instance()
    store.store("train_schema", TrainConfig)
    store.store("eval_schema", EvalConfig)
    store.store("export_schema", ExportConfig)
    store.store("serve_schema", ServeConfig)
    for name, node in {"grpo": GrpoConfig, "ppo": PpoConfig, "grpo_coupled": CoupledConfig}.items():
        store.store(name, node, group="schema")
