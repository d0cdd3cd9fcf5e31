"""Writing hints. Each prompt is encoded once, however many hints it gets.

This is not `generate`: a model's own generation settings would shape the samples but not their log-probabilities.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mempi.guide.batching import READING_PASS_TOKENS
from mempi.guide.beam_search import beam_search
from mempi.guide.decoding import Decoder, PromptCache, RowEach, SharedPrompts
from mempi.guide.prefix_trees import TREE_TOKENS
from mempi.guide.scoring import LAST_STATES
from mempi.guide.token_loops import Drawing, Drawn, Start, draw_in_fixed_steps, draw_with_fewest_rows
from mempi.guide.tree_support import TreeSupport
from mempi.models.attention import LeftPadded, layout_inputs
from mempi.models.cuda_graphs import StepRepeater
from mempi.models.fused_layers import casting_weights_once
from mempi.models.tokens import is_plain, length_batches, pad, positions

FIXED_STEP_DEVICES = {"cuda", "mps"}  # there, waiting for the device costs more than the rows of ended hints
# Every lane has room for the largest group. A batch so uneven that this takes several times the plain decoder's cache
# goes to the plain decoder.
MOST_LANE_WASTE = 4


@dataclass(frozen=True)
class Sample:
    """One hint that the guide wrote, with what an RL update needs of it."""

    ids: tuple[int, ...]  # as sampled, with the end token unless the hint was cut off
    log_probs: tuple[float, ...]
    text: str
    cut_off: bool
    states: Tensor = field(compare=False, repr=False)  # [tokens, width]: the state before each, for a critic
    sampler_log_probs: tuple[float, ...] | None = None  # where another engine drew it

    @property
    def length(self) -> int:
        """The number of tokens, not counting the end token."""
        return len(self.ids) - (not self.cut_off)


class Prefill:
    """A batch of prompts that the model has read: enough to decide, and the start of any number of hints."""

    def __init__(
        self,
        forward: Callable[..., Any],
        prompts: Sequence[Sequence[int]],
        like: Tensor,
        trees: Callable[[], TreeSupport],
    ) -> None:
        """`like` gives the device and the precision. `trees` runs the model, so it is asked only if needed."""
        self._forward = forward
        self._like = like
        self._trees = trees
        self._caches: list[PromptCache] = []
        passes = [
            self._read(prompts, sorted(numbers))
            for numbers in length_batches(list(map(len, prompts)), READING_PASS_TOKENS)
        ]
        order = torch.tensor([prompt for read in self._caches for prompt in read.prompts]).argsort().to(like.device)
        self.features = torch.cat([features for features, _ in passes])[order]  # [prompts, width]
        self.logits = torch.cat([logits for _, logits in passes])[order]  # [prompts, vocabulary]

    def write(self, owners: Sequence[int], tokenizer: Any, drawing: Drawing, repeater: StepRepeater) -> list[Sample]:
        """One hint for each entry of `owners`, an index into the prompts. Call it once."""
        if not owners:
            return []
        drawn: dict[int, Drawn] = {}
        with casting_weights_once(self._like.dtype):
            for decoder in self._decoders(owners, drawing.max_tokens):
                row_of_prompt = {prompt: row for row, prompt in enumerate(decoder.prompts)}
                hints = [hint for hint, owner in enumerate(owners) if owner in row_of_prompt]
                rows = [row_of_prompt[owners[hint]] for hint in hints]
                start = Start(self.logits[decoder.prompts], self.features[decoder.prompts], rows)
                drawn.update(zip(hints, self._draw(decoder, start, drawing, repeater), strict=True))
        in_order = [drawn[hint] for hint in range(len(owners))]
        texts = tokenizer.batch_decode([hint.ids for hint in in_order], skip_special_tokens=True)
        return [
            Sample(tuple(ids), tuple(log_probs), text.strip(), ids[-1] != drawing.end_token, states)
            for (ids, log_probs, states), text in zip(in_order, texts, strict=True)
        ]

    def likeliest(self, widths: Sequence[int], tokenizer: Any, max_tokens: int) -> list[list[str]]:
        """For each prompt, up to its width of different hints, the likeliest first. Like `write`, call it once."""
        owners = [prompt for prompt, width in enumerate(widths) for _ in range(width)]
        hints: list[list[str]] = [[] for _ in widths]
        with casting_weights_once(self._like.dtype):
            for decoder in self._decoders(owners, max_tokens):
                row_widths = [widths[prompt] for prompt in decoder.prompts]
                logits = self.logits[decoder.prompts]
                beams = beam_search(decoder, logits, row_widths, tokenizer.eos_token_id, max_tokens)
                for prompt, prompts_beams in zip(decoder.prompts, beams, strict=True):
                    texts = [tokenizer.decode(list(ids), skip_special_tokens=True).strip() for ids in prompts_beams]
                    hints[prompt] = list(dict.fromkeys(texts))
        return hints

    def _read(self, prompts: Sequence[Sequence[int]], numbers: list[int]) -> tuple[Tensor, Tensor]:
        """Runs those prompts in one pass and keeps its cache. Returns the states and the logits at their ends."""
        ids, mask = pad([prompts[number] for number in numbers], self._like.device, left=True)
        lengths = [len(prompts[number]) for number in numbers]
        width = max(lengths)
        # For padded rows the model would build a mask of width × width.
        is_ragged = min(lengths) < width > TREE_TOKENS and self._takes_layout(width)
        output = self._forward(
            input_ids=ids,
            position_ids=positions(mask),
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=LAST_STATES,
            **(layout_inputs(LeftPadded(lengths), self._like) if is_ragged else {"attention_mask": mask}),
        )
        self._caches.append(PromptCache(numbers, output.cache, mask))
        return output.hidden_states[-1][:, -1].to(torch.float32, copy=True), output.logits[:, -1]

    def _takes_layout(self, tokens: int) -> bool:
        return not self._trees().dense and tokens <= self._trees().limit

    @property
    def _prefers_fixed_steps(self) -> bool:
        return self._like.device.type in FIXED_STEP_DEVICES

    def _decoders(self, owners: Sequence[int], max_tokens: int) -> Iterator[Decoder]:
        """One decoder for all the prompts that have hints, or else a plain one for each pass, one after another."""
        hint_counts = Counter(owners)
        if hint_counts and self._should_share_prompts(hint_counts, max_tokens):
            room = max(hint_counts.values()) * max_tokens
            yield SharedPrompts(self._forward, self._caches, sorted(hint_counts), room, self._like)
            return
        while self._caches:
            read = self._caches.pop(0)
            if not hint_counts.keys().isdisjoint(read.prompts):
                yield RowEach(self._forward, read)

    def _should_share_prompts(self, hint_counts: Counter[int], max_tokens: int) -> bool:
        largest_group = max(hint_counts.values())
        if largest_group == 1 and not self._prefers_fixed_steps:
            return False  # nothing would be gained
        width = max(read.width for read in self._caches)
        lane_tokens = len(hint_counts) * (width + largest_group * max_tokens)
        plain_tokens = hint_counts.total() * (width + max_tokens)
        return (
            lane_tokens <= MOST_LANE_WASTE * plain_tokens
            and all(is_plain(read.cache, read.width) for read in self._caches)
            and self._takes_layout(width + max_tokens)
        )

    def _draw(self, decoder: Decoder, start: Start, drawing: Drawing, repeater: StepRepeater) -> list[Drawn]:
        if isinstance(decoder, SharedPrompts) and self._prefers_fixed_steps:
            return draw_in_fixed_steps(decoder, start, drawing, partial(repeater.repeat, device=self._like.device))
        return draw_with_fewest_rows(decoder, start, drawing)
