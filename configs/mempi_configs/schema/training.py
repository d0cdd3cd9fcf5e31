"""The options that `mempi-train` has beyond those of `mempi-eval`."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import II

from mempi.errors import require
from mempi.utils.checks import check_choice, check_range
from mempi_configs.schema.algo import AlgoConfig, GrpoConfig
from mempi_configs.schema.evaluation import RunConfig
from mempi_configs.schema.guide import GuideConfig
from mempi_configs.schema.rollout import COLLECT_SOURCES, Plugin


@dataclass
class LogFieldsConfig:
    """`collect.fields.*`: where a log's record keeps each part, as a JMESPath expression. None: as the preset says."""

    records: str | None = None  # the list of records, where one JSON value holds them all
    conversation: str | None = None  # where a record is a message, event or request: the id that joins an episode's
    messages: str | None = None  # the conversation
    task: str | None = None  # by default, the user's request
    task_id: str | None = None  # episodes that share it are tries at one task
    success: str | None = None  # true or false, or a word such as "failed"; it wins over the reward
    reward: str | None = None  # a number, which is compared with collect.success_reward
    status: str | None = None  # any text; only a word such as "failed" counts


@dataclass
class CollectConfig:
    """`collect.*`: where the bank's episodes come from."""

    # explore; reference: the tasks' own solutions; auto: those, where the suite has any; None: env.collect_source
    source: str | None = None
    tries: int = 8  # the first is the agent's best guess; a solved task gets no more
    temperature: float = 1.0  # of the later tries
    success_reward: float = 1.0  # in logs, a reward of at least this is a success; set it if any is above 1
    unlabelled: str = "success"  # or failure, where a logged episode states none; unset, a failure if others do
    judge: Any = None  # a model that labels such episodes instead: +endpoint@collect.judge=openai
    preset: str = "auto"  # the form of the logs: chat, responses, messages, events, tau2, inspect, atif or swe_agent
    fields: LogFieldsConfig = field(default_factory=LogFieldsConfig)
    # what to make of a role, type or field that mempi does not know: +collect.read_as.planner=assistant, or =ignore
    read_as: dict[str, str] = field(default_factory=dict)
    task_pattern: str | None = None  # finds the groups task and observation in a logged request; None: all is the task
    held_out: str = "refuse"  # or drop: what becomes of logs that hold validation or test tasks

    def __post_init__(self) -> None:
        check_choice("collect.source", self.source or "auto", COLLECT_SOURCES)
        check_choice("collect.unlabelled", self.unlabelled, ("success", "failure"))
        check_choice("collect.held_out", self.held_out, ("refuse", "drop"))
        check_range(self, "collect.", "tries temperature success_reward", 0, above=True)


@dataclass
class DistillConfig:
    """`distill.*`: Stage 1."""

    enabled: bool = True  # False starts Stage 2 from the untrained model
    epochs: float = 6.0  # over the bank
    learning_rate: float = 1.5e-3  # the peak, between a warm-up and a linear decay
    batch_size: int = 8  # prompts, each with all its hints
    search: bool = False  # choose the kind of hint, and half, all or twice these epochs, on validation
    hint_kind: str | None = None  # train on this kind of hint alone, such as plan or observation; None: on all

    def __post_init__(self) -> None:
        check_range(self, "distill.", "epochs learning_rate batch_size", 0, above=True)
        require(self.enabled or self.hint_kind is None, "distill.hint_kind needs distill.enabled=true")


@dataclass
class CheckpointsConfig:
    """`checkpoints.*`"""

    keep: int = 2  # the newest of Stage 2; the best is kept as well
    distill_every: int = 50  # steps between two saves in Stage 1

    def __post_init__(self) -> None:
        check_range(self, "checkpoints.", "keep distill_every", 1)


@dataclass
class SamplerConfig:
    """`sampler.*`: what writes Stage 2's hints."""

    engine: str = "guide"  # or vllm, on a GPU
    gpu_memory_share: float | None = None  # of each GPU, for vLLM; None: its weights and a step's KV cache

    def __post_init__(self) -> None:
        check_choice("sampler.engine", self.engine, ("guide", "vllm"))
        check_range(self, "sampler.", "gpu_memory_share", 0, 1, above=True)


@dataclass
class TrainConfig(RunConfig):
    """All the options of `mempi-train` and `train`."""

    incidental_options = (
        *("stop_after", "keep_work", "pilot", "dry_run", "dry_run_hours"),
        *("checkpoints", "sampler", "callbacks"),
    )

    memories: list[str] = field(default_factory=lambda: ["none", "retrieval", "distilled", "mempi_forced", "mempi"])
    tokenizer: str = II("guide.model")
    hinter: Plugin = field(default_factory=dict)  # writes the bank's hints; chosen by hinter=
    guide: GuideConfig = field(default_factory=GuideConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    algo: AlgoConfig = field(default_factory=GrpoConfig)
    collect: CollectConfig = field(default_factory=CollectConfig)
    logs: str | None = (
        None  # a file or folder of existing logs to build the bank from; collect.source=explore adds to it
    )
    eval_agent: Any = None  # the agent of the final comparison, if another: agent@eval_agent=openai
    stop_after: str | None = None  # bank or distill
    checkpoints: CheckpointsConfig = field(default_factory=CheckpointsConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    callbacks: dict[str, Any] = field(default_factory=dict)  # each hears of every step: +callbacks.name._target_=…
    keep_work: bool = False  # go on with a run although your code or data has changed
    pilot: bool = False  # play a few dozen episodes, say whether training looks worth paying for, and stop
    dry_run: bool = False  # check the set-up and estimate the cost, without loading weights
    dry_run_hours: float | None = None  # the job's allocation, for the dry run's warning; None: SLURM's, if known

    @property
    def explores(self) -> bool:
        """Whether the bank has hints from the training tasks: alone, or if asked for, beside given hints or logs."""
        return not (self.bank or self.logs) or self.collect.source in ("explore", "reference")

    @property
    def trains_on_bank(self) -> bool:
        """A user's checkpoint comes with no bank unless they give one, and none is collected just for SFT replay."""
        is_wanted = self.distill.enabled or (self.algo.steps and self.algo.imitation_weight)
        return bool(self.bank or self.logs or (is_wanted and not self.guide.checkpoint))

    def check(self) -> None:
        super().check()
        check_range(self, "", "dry_run_hours", 0, above=True)
        require(
            not (self.bank and self.logs), "give bank= or logs=, not both; a folder of logs may hold tables of hints"
        )
        check_choice("stop_after", self.stop_after or "bank", ("bank", "distill"))
        require(self.stop_after != "distill" or self.distill.enabled, "stop_after=distill needs distill.enabled=true")
