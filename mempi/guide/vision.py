"""Lets a vision-language model be sampled and scored like a text model.

The vision tower is frozen, so each screenshot goes through it once. The start of a prompt, up to the screenshot's last
token, is then written with stand-in ids, unique to that screenshot, and they are swapped for its embeddings as the
model runs. Sampling, prefix trees and the loss see lists of ids and nothing else.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mempi.errors import require
from mempi.models.tokens import defuse
from mempi.utils.images import open_image

STRIDE = 2**24  # a stand-in id is its picture's number times this, plus its place; no vocabulary is as large
REMEMBERED_PICTURES = 512


@dataclass
class Picture:
    """An encoded screenshot: the start of a prompt, up to the screenshot's last token."""

    number: int
    ids: Tensor  # [tokens]: the real ones
    is_patch: Tensor  # [tokens]
    embeddings: Tensor  # [patches, width]
    # Where a model gives patches positions on several axes: their offsets from the plain count, [axes, tokens].
    offsets: Tensor | None


class PicturePrompt(list[int]):
    """Ids that keep their picture alive."""

    picture: Picture


class _SeenEnoughError(Exception):
    pass


class Vision:
    """Encodes and caches a guide's screenshots, each shrunk to at most `longest_side` pixels."""

    def __init__(self, model: Any, processor: Any, longest_side: int) -> None:
        require(getattr(processor, "image_token", None), "guide.prompt.screenshot needs a vision-language model")
        self.processor = processor
        self._model = model
        self._side = longest_side
        self._pictures: WeakValueDictionary[int, Picture] = WeakValueDictionary()
        self._by_digest: WeakValueDictionary[bytes, Picture] = WeakValueDictionary()
        self._numbers = count(1)
        self._keep = lru_cache(REMEMBERED_PICTURES)(self._pictures.__getitem__)

    def encode(self, text: str, screenshot: bytes | None) -> list[int]:
        """The chat prompt for one message: the screenshot, then the text."""
        tokenizer = self.processor.tokenizer
        parts = [*([{"type": "image"}] if screenshot else []), {"type": "text", "text": defuse(tokenizer, text)}]
        rendered = self.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        before, marker, after = rendered.rpartition(self.processor.image_token)
        rest = list(tokenizer(after, add_special_tokens=False, verbose=False).input_ids)
        if not screenshot:
            return rest
        key = hashlib.sha256(screenshot).digest()
        picture = self._by_digest[key] = self._by_digest.get(key) or self._look(before + marker, screenshot)
        prompt = PicturePrompt([picture.number * STRIDE + place for place in range(len(picture.ids))] + rest)
        prompt.picture = self._keep(picture.number)
        return prompt

    @contextmanager
    def showing(self, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the model's inputs with real ids [rows, tokens] in place of the stand-ins.

        Within the block, the embedding layer gives the cached embeddings for the patches.
        """
        if inputs.get("cache") is not None:  # a hint's tokens are real, and finding that out would wait for the GPU
            yield inputs
            return
        ids = inputs["input_ids"]
        positions = inputs.get("position_ids")
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        real = ids.clone()
        patches = []
        for number in (ids[ids >= STRIDE] // STRIDE).unique().tolist():
            picture = self._pictures[number]
            here = ids // STRIDE == number
            places = (ids[here] % STRIDE).cpu()
            real[here] = picture.ids[places].to(ids.device)
            if picture.offsets is not None:
                positions = positions.expand(len(picture.offsets), *ids.shape).clone()
                positions[:, here] += picture.offsets[:, places].to(ids.device)
            is_patch = picture.is_patch[places]
            rows = (picture.is_patch.cumsum(0) - 1)[places[is_patch]]
            patches.append((here.nonzero()[is_patch.to(ids.device)].unbind(1), picture.embeddings[rows]))

        def put_patches(_: Any, __: Any, embedded: Tensor) -> Tensor:
            for where, embeddings in patches:
                embedded = embedded.index_put(where, embeddings.to(embedded))
            return embedded

        with self._model.get_input_embeddings().register_forward_hook(put_patches):
            yield {**inputs, "input_ids": real, "position_ids": positions}

    def own_inputs(self, text: str, screenshot: bytes) -> Any:
        """What the model's processor makes of a rendered prompt."""
        # A screenshot is shown whole; tiles would cost up to seventeen times the tokens.
        whole = {"do_image_splitting": False} if hasattr(self.processor.image_processor, "do_image_splitting") else {}
        images = [open_image(screenshot, self._side)]
        return self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **whole)

    @torch.no_grad()
    def _look(self, text: str, screenshot: bytes) -> Picture:
        """Runs the model as far as its language model, and takes what that is handed."""
        inputs = self.own_inputs(text, screenshot).to(self._model.device)
        handed = {}

        def take(_: Any, __: Any, arguments: dict[str, Any]) -> None:
            handed.update(arguments)
            raise _SeenEnoughError

        with self._model.get_decoder().register_forward_pre_hook(take, with_kwargs=True), suppress(_SeenEnoughError):
            self._model(**inputs)
        # Some models also feed the image into later layers, or let its patches see each other.
        plain = handed.get("deepstack_visual_embeds") is None and not isinstance(handed.get("attention_mask"), dict)
        require(
            plain and handed.get("inputs_embeds") is not None,
            "this vision-language architecture is not supported; guide=vlm and guide=qwen_vl name two that are",
        )
        ids = inputs["input_ids"][0].cpu()
        positions = handed.get("position_ids")
        offsets = None
        if positions is not None and positions.dim() == 3:
            # Rotary positions are relative, so moving the picture on lets the text after it keep the plain count.
            positions = positions[:, 0].cpu()
            offsets = positions + (len(ids) - 1 - positions.max()) - torch.arange(len(ids))
        is_patch = ids == self.processor.tokenizer.convert_tokens_to_ids(self.processor.image_token)
        picture = Picture(next(self._numbers), ids, is_patch, handed["inputs_embeds"][0].cpu()[is_patch], offsets)
        self._pictures[picture.number] = picture
        return picture
