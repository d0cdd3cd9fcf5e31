"""A causal model's keys and values for recent prompts. An episode's next prompt mostly repeats its last one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mempi.models.tokens import is_plain
from mempi.utils.lru_cache import LruCache

Ids = Sequence[int]

PASS_TOKENS = 32  # on a CPU, a pass costs about this many tokens more than those that it reads


class PrefixCache:
    """A KV cache of prompts, for batches that are padded on the left. The oldest are evicted beyond `mib` MiB."""

    def __init__(self, mib: float = 0) -> None:
        # By the prompt's ids: keys, values, keys, … of each layer, each [heads, tokens, head width].
        self._kept: LruCache[bytes, list[Tensor]] = LruCache(
            mib * 2**20, lambda kept: sum(each.nbytes for each in kept)
        )

    def recall(self, prompts: Sequence[Ids]) -> Any:
        """A KV cache for as many of the batch's first columns as are known in every row, or None.

        Its tensors have shape [prompts, heads, columns, head width].
        """
        found = [self._nearest(prompt) for prompt in prompts]
        width = max(map(len, prompts))
        columns = width - max(1, *(len(prompt) - known for prompt, (known, _) in zip(prompts, found, strict=True)))
        if not columns:
            return None
        rows = [
            [_placed(tensor, width - len(prompt), columns) for tensor in self._kept[key]]
            for prompt, (_, key) in zip(prompts, found, strict=True)
        ]
        joined = [torch.stack(each) for each in zip(*rows, strict=True)]
        for known, key in found:
            if 2 * known > len(_ids(key)):  # the new prompt takes its place
                self._kept.pop(key, None)
        return DynamicCache(list(zip(joined[::2], joined[1::2], strict=True)))

    def catch_up(self, model: Any, prompts: Sequence[Ids]) -> None:
        """Reads alone those prompts that are far less known than the rest, such as a new episode's.

        Otherwise every row of their batch would be read again from as far back. A GPU hardly notices that.
        """
        if model.device.type != "cpu":
            return
        unknown = [len(prompt) - self._nearest(prompt)[0] for prompt in prompts]

        def cost(together: int) -> int:
            return together * len(prompts) + sum(count + PASS_TOKENS for count in unknown if count > together)

        together = min(unknown, key=cost)
        for prompt, count in zip(prompts, unknown, strict=True):
            if count > together and self._kept:  # an empty cache may be one that cannot keep this model's keys
                known = self.recall([prompt])
                new = torch.tensor([prompt[0 if known is None else known.get_seq_length() :]])
                self.keep([prompt], model(new, cache=known, use_cache=True, logits_to_keep=1).cache, 0)

    def keep(self, prompts: Sequence[Ids], cache: Any, following: int) -> None:
        """Stores each prompt's keys and values from `cache`, which holds the prompts and `following` more tokens."""
        width = max(map(len, prompts))
        if not (self._kept.maxsize and is_plain(cache, width + following)):
            return
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        for row, prompt in enumerate(prompts):
            key = np.array(prompt, dtype=np.int32).tobytes()
            self._kept[key] = [tensor[row, :, width - len(prompt) : width].clone() for tensor in tensors]

    def clear(self) -> None:
        """Forgets every prompt."""
        self._kept.clear()

    def _nearest(self, prompt: Ids) -> tuple[int, bytes]:
        """The kept prompt that starts most like this one, and for how many tokens."""
        wanted = np.array(prompt)

        def shared(kept: np.ndarray) -> int:
            return int(np.cumprod(kept[: len(wanted)] == wanted[: len(kept)]).sum())

        return max(((shared(_ids(key)), key) for key in self._kept), default=(0, b""))


def _ids(key: bytes) -> np.ndarray:  # [tokens]
    return np.frombuffer(key, dtype=np.int32)


def _placed(tensor: Tensor, padding: int, columns: int) -> Tensor:
    """Pads [heads, tokens, head width] on the left, and cuts it to [heads, columns, head width]."""
    return torch.nn.functional.pad(tensor, (0, 0, padding, 0))[:, :columns]
