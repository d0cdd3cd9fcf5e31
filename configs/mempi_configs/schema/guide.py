"""`guide.*`: the model, its prompt and its adapter."""

from dataclasses import dataclass, field

from omegaconf import II

from mempi.utils.checks import check_range

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class PromptConfig:
    """`guide.prompt.*`"""

    template: str = "Task: {task}\n{observation}\nHint:\n"
    chat: bool = False  # wrap the prompt in the model's chat template
    max_prompt_tokens: int = II("oc.select:env.guide_tokens,512")  # a longer prompt loses its observation's end
    max_hint_tokens: int = 32  # unless you set it, it is raised to the bank's longest hint, up to 512
    screenshot: bool = False  # the model is a vision-language model, and sees one
    screenshot_pixels: int = 512  # on its longer side


@dataclass
class LoraConfig:
    """`guide.lora.*`"""

    enabled: bool = True  # False trains every weight, and wants far lower learning rates
    rank: int = 16  # of the adapter
    alpha: float = 32.0  # its output is scaled by alpha / rank
    modules: list[str] = field(default_factory=list)  # empty: every linear layer but the output

    def __post_init__(self) -> None:
        check_range(self, "guide.lora.", "rank alpha", 0, above=True)


@dataclass
class GuideConfig:
    """`guide.*`"""

    model: str = SMALL_MODEL  # any causal model
    checkpoint: str | None = None  # a guide or a run's folder to go on from; it brings its model, prompt and adapter
    device: str = "auto"  # or cuda, mps or cpu
    dtype: str = "auto"  # bfloat16 on a GPU that has it, else float32
    prompt: PromptConfig = field(default_factory=PromptConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
