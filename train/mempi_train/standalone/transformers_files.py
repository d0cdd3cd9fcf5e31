"""An export for transformers and vLLM: a whole model, with its tokenizer and its generation settings."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import save_whole
from mempi.models.loading import DTYPES
from mempi_train.standalone.chat_template import ChatTemplate
from mempi_train.standalone.folding import end_tokens


class TransformersFiles:
    """The `Form` of `format=transformers`."""

    def __init__(self, dtype: str) -> None:
        self._dtype = DTYPES[dtype]
        self.precision = dtype
        self.remedies = [] if dtype == "float32" else ["dtype=float32"]

    def check(self, model: Any, tokenizer: Any) -> None:
        """Any language model will do."""

    @torch.no_grad()
    def round(self, model: Any) -> None:
        """Gives the model the file's weights. Its arithmetic stays in float32."""
        for weight in model.parameters():
            weight.copy_(weight.to(self._dtype))

    def write(self, folder: Path, model: Any, tokenizer: Any, prompt: PromptFormat, template: ChatTemplate) -> None:
        """Writes the files, and leaves the model with the weights that were written."""
        model.generation_config = GenerationConfig(
            do_sample=True,
            top_k=1,  # greedy, in the one way that both transformers and vLLM read from this file
            max_new_tokens=prompt.max_hint_tokens,
            eos_token_id=end_tokens(tokenizer),
            pad_token_id=tokenizer.pad_token_id,
        )
        _cast_weights(model, self._dtype)
        save_whole(model, folder)
        _cast_weights(model, torch.float32)
        tokenizer.save_pretrained(folder)


def _cast_weights(model: Any, dtype: torch.dtype) -> None:
    """`model.to` would also round the rotary frequencies, which are not saved."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
