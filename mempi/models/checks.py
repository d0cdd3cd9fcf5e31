"""Finding a model that cannot be used, before any work is done and without loading its weights."""

from transformers import AutoConfig

from mempi.errors import require
from mempi.models import TINY
from mempi.models.language_part import writes_text
from mempi.models.loading import load_processor, loading


def check_language_model(name: str) -> None:
    """Refuses a model that writes no text, such as an image classifier."""
    if name == TINY:
        return
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    require(
        config.is_encoder_decoder or writes_text(config),
        f"{name} is a {config.model_type} model, which writes no text; give a language or vision-language model",
    )


def check_vision_model(name: str) -> None:
    """Refuses a model that sees no images, or whose processor needs a library that is missing, such as torchvision."""
    require(
        getattr(load_processor(name), "image_token", None),
        f"guide.prompt.screenshot needs a vision-language model, and {name} is none; give guide=vlm or guide=qwen_vl",
    )
