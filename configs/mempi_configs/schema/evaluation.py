"""The options of `mempi-eval`, most of which `mempi-train` shares."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import II

from mempi.errors import require
from mempi.runtime.distributed.options import DistributedConfig
from mempi.types import SPLITS
from mempi.utils.checks import check_choice, check_range
from mempi_configs.schema.guide import SMALL_MODEL
from mempi_configs.schema.rollout import Plugin, RolloutConfig, SpendingConfig, TaskLimits
from mempi_configs.sweep_jobs import SweepJob

ALL = "all"
RETRYING = ("retry", "reflexion", "paramagent", "paramagent_plus", "mempi_retry")


@dataclass
class CompareConfig:
    """`compare.*`: the rules of a comparison."""

    # A memory is measured against the first of these that has as many attempts.
    baselines: list[str] = field(default_factory=lambda: ["none", "retry"])
    retrying: list[str] = field(default_factory=lambda: list(RETRYING))  # the other memories get one attempt
    attempts: int = 5  # for each task, of a memory that tries again
    max_tokens: int | None = None  # no attempt begins once the agent has spent this many on the task
    confidence: float = 0.65  # where the environment gives no signal, attempts end at this much agreement
    oracle: bool = False  # let hidden checks decide when to retry; the report says so
    online: list[str] = field(default_factory=list)  # memories that learn from the test tasks as they go, or [all]
    online_batch: int = 8  # tasks played between two lessons
    order: str = "given"  # of the tasks; interleaved: the kinds take turns; blocks: one kind after another
    probe_tasks: int = 0  # after each block, play this many validation tasks of each kind, to measure forgetting
    samples: int = 1  # above 1: this many further plays of each task, for narrower intervals and pass@k
    sample_temperature: float = 0.8  # of those further plays
    fitted: str | None = None  # an earlier comparison's folder, whose memories are loaded instead of fitted

    def __post_init__(self) -> None:
        check_range(self, "compare.", "attempts max_tokens online_batch samples", 1)
        check_range(self, "compare.", "probe_tasks sample_temperature", 0)
        check_range(self, "compare.", "confidence", 0, 1)
        check_choice("compare.order", self.order, ("given", "interleaved", "blocks"))
        require(not self.probe_tasks or self.order == "blocks", "compare.probe_tasks needs compare.order=blocks")

    def attempts_for(self, memory: str) -> int:
        """How often that memory may try a task."""
        return self.attempts if memory in (*self.retrying, "retry") else 1


@dataclass
class MemoryModels:
    """`memory_models.*`: the baselines' models. `small` is by default the one that the guide is built on."""

    small: str = II("oc.select:guide.model,${base_model_of:${oc.select:run,null}," + SMALL_MODEL + "}")
    embedding: str = "sentence-transformers/all-MiniLM-L6-v2"  # for search by meaning


@dataclass
class RunConfig:
    """What training and evaluation share. A plug-in that is left empty is the one that its config group chooses."""

    composed: ClassVar[bool] = False  # True on one that Hydra has completed
    given: ClassVar[frozenset[str]] = frozenset()  # on such a one, the dotted keys and groups that the user set
    sweep_job: ClassVar[SweepJob | None] = None  # on one of a sweep
    incidental_options: ClassVar[tuple[str, ...]] = (
        *("output_dir", "stage_dir", "fresh"),
        *("logger", "distributed"),
    )

    env: Plugin = field(default_factory=dict)  # chosen by env=, which brings its own options
    mix: dict[str, Any] = field(default_factory=dict)  # more suites beside env, as in +env@mix.web=miniwob
    agent: Plugin = field(default_factory=dict)  # chosen by agent=, likewise
    memory: dict[str, Any] = field(default_factory=dict)  # every memory that can be named, with its options
    memories: list[str] = field(default_factory=lambda: ["none"])  # those to compare, or [all]
    memory_models: MemoryModels = field(default_factory=MemoryModels)
    llm: Any = None  # writes the memories' reflections: llm=local or llm=openai; None: the agent's own model
    compare: CompareConfig = field(default_factory=CompareConfig)
    logger: Plugin = field(default_factory=dict)  # chosen by logger=
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    split: str = "test"  # where the memories are compared: train, validation, test or all
    bank: str | None = None  # a file of hints, used instead of a collected bank
    corrupt_bank: float = 0.0  # the share of its hints to swap for wrong ones
    tokenizer: str = SMALL_MODEL  # counts every memory's hint tokens
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    max_tasks: TaskLimits = field(default_factory=TaskLimits)
    spending: SpendingConfig = field(default_factory=SpendingConfig)
    seed: int = 0  # of all sampling and initial weights; a world has its own
    output_dir: str | None = None  # None: outputs/<env>-<a hash of the config>
    stage_dir: str = "outputs/stages"  # work that runs share: banks, Stage 1 guides, screened tasks
    fresh: bool = False  # reuse no stored work; what output_dir holds is moved aside

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLITS)
        check_range(self, "", "corrupt_bank", 0, 1)
        check_range(self, "", "seed", 0, 2**32 - 1)

    def gives(self, *options: str) -> bool:
        """Whether the user set one of these options or groups, or an option under one."""
        return any(key == each or key.startswith(f"{each}.") for key in self.given for each in options)

    def check(self) -> None:
        """The checks that need the whole, composed config."""
        require(len(set(self.memories)) == len(self.memories), "memories names one memory twice")
        for key, names in {"memories": self.memories, "compare.online": self.compare.online}.items():
            for name in names:
                check_choice(f"each of {key}", name, (*self.memory, ALL))
        for key in ("baselines", "retrying"):
            for name in getattr(self.compare, key):
                check_choice(f"each of compare.{key}", name, tuple(self.memory))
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
    """All the options of `mempi-eval` and `evaluate`."""

    incidental_options = ("send",)

    run: str | None = None  # a training run's folder, which supplies the bank, the guides and the options left open
    merge: list[str] = field(default_factory=list)  # run folders, or patterns, to put in one table instead of playing
    send: list[str] = field(default_factory=list)  # finished runs' folders, or patterns, to send to W&B instead

    def check(self) -> None:
        super().check()
        require(self.memories, "memories is empty; name at least one, as in memories=[none]")
        require(not (self.merge and self.send), "give merge or send, not both; merge takes logger=wandb itself")
