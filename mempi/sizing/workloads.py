"""The fullest passes and batches that mempi's own batching can form from prompts and hints of given limits."""

from dataclasses import dataclass

import torch

from mempi.guide.batching import prompt_batch_tokens
from mempi.guide.sampling import SHARING_PROMPTS
from mempi.sizing.peak_memory import FLOAT32, ONE_GPU, Batch, Model, Pass, Sharding, sampling_bytes, training_bytes

ANY_NUMBER = 2**31


@dataclass(frozen=True)
class Workload:
    """A model with its limits on a prompt and a hint, on a GPU of `card_bytes`."""

    model: Model
    prompt_tokens: int
    hint_tokens: int
    card_bytes: int

    def training_bytes(
        self,
        prompts: int,
        hints_each: int,
        micro_batch_tokens: int,
        checkpointed_above: float,
        sharding: Sharding = ONE_GPU,
        reference: bool = False,
    ) -> float:
        """The peak of a step on that many prompts. Passes of over `checkpointed_above` tokens are checkpointed."""
        family_hints = hints_each * self.hint_tokens
        longest = self.prompt_tokens + family_hints  # a prompt and its hints are never cut apart
        filled = min(micro_batch_tokens, prompts * longest)
        passes = [
            Pass(longest, family_hints, longest > checkpointed_above),
            Pass(filled, min(prompts * family_hints, filled), filled > checkpointed_above),  # of shorter prompts
        ]
        return max(training_bytes(self.model, each, sharding, reference) for each in passes)

    def sampling_bytes(self, prompts: int = ANY_NUMBER, hints_each: int = 1) -> float:
        """What writing hints for that many prompts takes at its peak, beside the weights."""
        precision = torch.float32 if self.model.number_bytes == FLOAT32 else torch.bfloat16
        budget = prompt_batch_tokens(self.model.shape.config(), precision, self.card_bytes)
        fewest = max(budget // (self.prompt_tokens + self.hint_tokens), 1)
        peaks = []
        # Shorter prompts can fill the budget better, and be too many to share their caches.
        for count in {min(each, prompts) for each in (fewest, fewest + 1, max(fewest, SHARING_PROMPTS + 1))}:
            length = self.prompt_tokens if count <= fewest else max(budget // count - self.hint_tokens, 0)
            peaks.append(sampling_bytes(self.model, Batch(count, length, count * hints_each, self.hint_tokens)))
        return max(peaks)
