"""The fullest passes and batches that mempi's own batching can form from prompts and hints of given limits."""

from dataclasses import dataclass

from mempi.guide.batching import hint_share, prompt_batch_tokens
from mempi.sizing.peak_memory import ONE_GPU, Batch, Model, Pass, Sharding, sampling_bytes, training_bytes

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
        config = self.model.shape.config()
        cache_number_bytes = self.model.state_number_bytes
        budget = prompt_batch_tokens(config, cache_number_bytes, self.card_bytes)
        hints_share = hints_each * hint_share(config, cache_number_bytes, self.hint_tokens)
        fitting = min(max(budget // (self.prompt_tokens + hints_share), 1), prompts)
        batches = [Batch(fitting, self.prompt_tokens, hints_each, self.hint_tokens)]
        shorter = budget // (fitting + 1) - hints_share  # one prompt more, of this length, fills the budget better
        if fitting < prompts and shorter > 0:
            batches.append(Batch(fitting + 1, shorter, hints_each, self.hint_tokens))
        return max(sampling_bytes(self.model, batch) for batch in batches)
