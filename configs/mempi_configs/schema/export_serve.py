"""The options of `mempi-export`, `mempi-serve` and `mempi-feedback`."""

from dataclasses import dataclass, field

from mempi.errors import require
from mempi.feedback.options import UpdateConfig
from mempi.utils.checks import check_choice, check_range
from mempi.utils.templates import check_template


@dataclass
class ExportConfig:
    """All the options of `mempi-export`."""

    checkpoint: str  # a checkpoint, a guide, or a run's folder, which stands for its best
    output_dir: str  # where the guide is written
    merge: bool = False  # fold the adapter into the model, which then loads in plain transformers
    dtype: str = "float32"  # of merged weights, or bfloat16
    device: str = "cpu"  # on which the export is checked
    push_to: str | None = None  # a repository on the Hugging Face Hub, as owner/name
    private: bool = True  # of a repository that push_to makes
    format: str = "guide"  # for mempi; or one model that abstains by itself: gguf, or transformers, also for vLLM
    quantisation: str = "q8_0"  # of format=gguf; or f16, q5_0 or q4_0
    threshold: float | None = None  # the guide speaks from this probability on; None: the one that it has
    bank: str | None = None  # more tasks to fit and check gguf or transformers on; needed away from the run's folder
    min_agreement: float = 0.95  # those two are refused if a lower share of the tasks gets the guide's answer

    def __post_init__(self) -> None:
        check_choice("format", self.format, ("guide", "transformers", "gguf"))
        check_choice("quantisation", self.quantisation, ("f16", "q8_0", "q5_0", "q4_0"))
        check_range(self, "", "threshold min_agreement", 0, 1)
        require(self.format == "gguf" or self.quantisation == "q8_0", "quantisation needs format=gguf")
        require(self.format != "gguf" or self.dtype == "float32", "format=gguf takes quantisation, and not dtype")
        require(self.format != "guide" or not self.bank, "bank serves only format=gguf and format=transformers")
        check_choice("dtype", self.dtype, ("float32", "bfloat16"))


@dataclass
class ProxyConfig:
    """`proxy.*`: adding hints to requests on their way to your agent's endpoint."""

    upstream: str | None = None  # that endpoint, such as http://localhost:8000/v1; None: no proxy
    upstream_key_env: str | None = None  # the variable with its key; None: the client's own, unless it is mempi's
    task_pattern: str | None = None  # finds (?P<task>…) and (?P<observation>…) in a user message; None: the guide's own
    template: str = "Hint: {hint}\n\n{message}"  # takes that message's place
    guide_timeout: float = 30.0  # seconds, after which the request goes on without a hint
    upstream_timeout: float = 600.0  # seconds to wait for the endpoint
    place: str = "message"  # where the hint goes: the message that holds the task, or the system prompt (system)
    system_template: str = "{system}\n\nHint: {hint}"  # takes the system prompt's place, under place=system

    @property
    def chosen_template(self) -> str:
        """The template of `place`."""
        return self.system_template if self.place == "system" else self.template

    def __post_init__(self) -> None:
        check_choice("proxy.place", self.place, ("message", "system"))
        check_template("proxy.template", self.template, ["hint", "message"])
        check_template("proxy.system_template", self.system_template, ["hint", "system"])
        require(
            self.place == "message" or self.template == ProxyConfig.template,
            "proxy.place=system takes proxy.system_template, and not proxy.template",
        )
        require(
            self.place == "system" or self.system_template == ProxyConfig.system_template,
            "proxy.system_template needs proxy.place=system",
        )
        check_range(self, "proxy.", "guide_timeout upstream_timeout", 0, above=True)


@dataclass
class RecordingConfig:
    """`feedback.*`: recording guidance and its outcomes, for `mempi-feedback`."""

    store: str | None = None  # a folder; None: nothing is recorded, held out or explored
    holdout: float = 0.1  # the share of conversations that get no hint, against which the effect is measured
    explore: float = 0.1  # the share that get a sampled hint, from which an update learns
    max_mib: float = 1024.0  # past this, the oldest records are dropped
    max_age_hours: float = 168.0  # later feedback is refused

    def __post_init__(self) -> None:
        check_range(self, "feedback.", "holdout explore", 0, 1)
        check_range(self, "feedback.", "max_mib", 1)
        check_range(self, "feedback.", "max_age_hours", 0, above=True)
        require(self.holdout + self.explore <= 1, "feedback.holdout and feedback.explore add up to more than 1")


@dataclass
class ServeConfig:
    """All the options of `mempi-serve`."""

    checkpoint: str  # a guide, a checkpoint, a run's folder, which stands for its best, or <run>/memories/<name>
    device: str = "auto"  # or cuda, mps or cpu
    dtype: str = "auto"  # bfloat16 on a GPU that has it, else float32
    host: str = "127.0.0.1"  # any other needs a key
    port: int = 8400  # 0: any free one
    api_key_env: str = "MEMPI_API_KEY"  # if this variable is set, clients must send its value as their API key
    max_request_mib: float = 16.0  # a larger request is refused
    max_batch: int = 256  # inputs in one request
    proxy: ProxyConfig = field(default_factory=ProxyConfig)
    max_waiting: int = 1024  # inputs queued for the guide; more get a 503, or pass through the proxy without a hint
    shutdown_seconds: int = 5  # that requests under way get to finish, after SIGTERM or Ctrl-C
    feedback: RecordingConfig = field(default_factory=RecordingConfig)
    mcp: bool = False  # also serve the guide as an MCP tool, at /mcp
    page: bool = False  # also serve a page at /, on which to try the guide by hand
    threshold: float | None = None  # the guide speaks from this probability on; None: the one that it has

    def __post_init__(self) -> None:
        check_range(self, "", "threshold", 0, 1)
        check_range(self, "", "port", 0, 65535)
        check_range(self, "", "max_request_mib max_batch max_waiting", 0, above=True)
        check_range(self, "", "shutdown_seconds", 0)


@dataclass
class FeedbackConfig:
    """All the options of `mempi-feedback`."""

    store: str  # the folder that mempi-serve was given as feedback.store
    action: str = "report"  # or update, rollback or delete
    id: str | None = None  # of the record to delete
    checkpoint: str | None = None  # whose versions to update or roll back; None: the guide being served, or served last
    device: str = "auto"  # or cuda, mps or cpu
    dtype: str = "auto"  # bfloat16 on a GPU that has it, else float32
    update: UpdateConfig = field(default_factory=UpdateConfig)

    def __post_init__(self) -> None:
        check_choice("action", self.action, ("report", "update", "rollback", "delete"))
        require(bool(self.id) == (self.action == "delete"), "action=delete and id=<the guidance's id> go together")
