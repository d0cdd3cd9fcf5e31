"""The sizes of a language model that its memory depends on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig, AutoModel, Qwen2Config

from mempi.errors import MempiError
from mempi.models import TINY
from mempi.models.loading import loading
from mempi.models.tiny import tiny_model


@dataclass(frozen=True)
class Shape:
    """A decoder with a gated MLP and grouped-query attention. Any other model is taken for the nearest such one."""

    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False  # the output layer is the embedding
    other_weights: int = 0  # beyond those matrices: norms, biases, a vision tower, further experts
    odd_head_width: int | None = None  # where the heads do not simply divide the width

    @property
    def main_sizes(self) -> tuple[int, int, int, int, int, int]:
        """The six sizes that every shape must be given."""
        return self.layers, self.width, self.mlp, self.heads, self.kv_heads, self.vocabulary

    @property
    def head_width(self) -> int:
        """Of one head's queries, keys or values."""
        return self.odd_head_width or self.width // self.heads

    @property
    def kv_width(self) -> int:
        """Of one token's keys, or of its values, in one layer."""
        return self.head_width * self.kv_heads

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The input and output widths of one layer's matrices, by their usual names."""
        return {
            "q_proj": (self.width, self.head_width * self.heads),
            "k_proj": (self.width, self.kv_width),
            "v_proj": (self.width, self.kv_width),
            "o_proj": (self.head_width * self.heads, self.width),
            "gate_proj": (self.width, self.mlp),
            "up_proj": (self.width, self.mlp),
            "down_proj": (self.mlp, self.width),
        }

    @property
    def weights(self) -> int:
        """How many the model has."""
        layer = sum(inputs * outputs for inputs, outputs in self.linear_layers.values())
        embeddings = self.vocabulary * self.width * (1 if self.tied else 2)
        return self.layers * layer + embeddings + self.other_weights

    def lora_weights(self, rank: int, modules: Sequence[str] = ()) -> int:
        """How many LoRA adds to those modules. With none named, or an unusual name, every matrix is counted."""
        usual = self.linear_layers
        names = modules if modules and set(modules) <= usual.keys() else usual
        return self.layers * rank * sum(sum(usual[name]) for name in names)

    def config(self, **options: object) -> Qwen2Config:
        """The config of a Qwen2 model of this shape."""
        return Qwen2Config(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.mlp,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_width,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            **options,
        )


QWEN_7B = Shape(28, 3584, 18944, 28, 4, 152064, other_weights=333_312)
# The models that mempi's own configs name for a GPU, so that a node with no network can size them.
KNOWN = {
    "Qwen/Qwen2.5-7B-Instruct": QWEN_7B,
    "Qwen/Qwen2.5-VL-7B-Instruct": replace(QWEN_7B, other_weights=677_000_000),
}


def shape_of(name: str) -> Shape | None:
    """From the model's config. If that cannot be read, a guess from a size such as 14B in its name, or else None."""
    if name in KNOWN:
        return KNOWN[name]
    try:
        with loading(name):
            return _read(name)
    except MempiError:
        billions = re.search(r"(\d+(?:\.\d+)?)B\b", name)
        return _scaled(float(billions[1]) * 1e9) if billions else None


def _read(name: str) -> Shape:
    with torch.device("meta"):
        model = tiny_model() if name == TINY else AutoModel.from_config(AutoConfig.from_pretrained(name))
    text = model.config.get_text_config()
    tied = bool(getattr(model.config, "tie_word_embeddings", True))
    shape = Shape(
        text.num_hidden_layers,
        text.hidden_size,
        getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
        heads := getattr(text, "num_attention_heads", 1),
        getattr(text, "num_key_value_heads", None) or heads,
        text.vocab_size,
        tied,
    )
    if (head_width := getattr(text, "head_dim", None)) and head_width != shape.head_width:
        shape = replace(shape, odd_head_width=head_width)
    output = 0 if tied else text.vocab_size * text.hidden_size
    return replace(shape, other_weights=model.base_model.num_parameters() + output - shape.weights)


def _scaled(weights: float) -> Shape:
    """A model of that many weights, with the proportions of `QWEN_7B`."""
    factor = (weights / QWEN_7B.weights) ** (1 / 3)
    grown = {name: max(round(getattr(QWEN_7B, name) * factor), 1) for name in ("layers", "width", "mlp")}
    shape = replace(QWEN_7B, **grown, other_weights=0)  # type: ignore[arg-type]
    return replace(shape, other_weights=round(weights) - shape.weights)
