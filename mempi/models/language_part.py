"""A vision-language model as a text model, for whatever is given one and shows it no screenshot."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def is_vision_language(config: Any) -> bool:
    """Whether transformers can load this architecture only together with its vision tower."""
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def writes_text(config: Any) -> bool:
    """Whether it is a causal language model, with a vision tower or without."""
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_vision_language(config)


def drop_vision_tower(model: Any) -> None:
    """Leaves only the language model and its head, so that the tower takes no memory and gets no adapters."""
    _keep_only(model, {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()})


def _keep_only(module: nn.Module, kept: set[nn.Module]) -> None:
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, nn.Identity())
        elif child not in kept:
            _keep_only(child, kept)
