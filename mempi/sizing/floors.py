"""The least time that a device needs for a piece of Stage 2, from the bytes that must move and the sums to be done."""

from dataclasses import dataclass
from typing import NamedTuple

from mempi.models.token_bytes import cache_bytes_per_token
from mempi.sizing.peak_memory import Batch, Model


class Ceilings(NamedTuple):
    """What a device does at its best."""

    bytes_per_second: float
    operations_per_second: float


@dataclass(frozen=True)
class Floors:
    """The floors, in seconds, for a model under LoRA that works on one batch of prompts and their hints."""

    model: Model
    batch: Batch
    ceilings: Ceilings

    @property
    def reading(self) -> float:
        """Reading the prompts."""
        batch = self.batch
        operations = self._matrix_operations(batch.prompt_tokens, 1) + self._attention_operations(hint_tokens=0)
        return max(self._computing(batch.prompts * operations), self._moving(self._weight_bytes))

    @property
    def cache_reading(self) -> float:
        """One decoding step's attention, halfway through the hints."""
        batch = self.batch
        tokens = batch.prompts * (batch.prompt_tokens + self._hint_tokens / 2)
        return self._moving(tokens * cache_bytes_per_token(self.model.shape.config(), self.model.number_bytes))

    @property
    def token(self) -> float:
        """One decoding step, which gives every hint a token."""
        rows = self.batch.prompts * self.batch.hints_each
        return max(
            self._moving(self._weight_bytes) + self.cache_reading, self._computing(self._matrix_operations(rows, rows))
        )

    @property
    def scoring(self) -> float:
        """A forward pass over every prompt's tree."""
        return self._trees(matrix_passes=1, attention_passes=1)

    @property
    def update(self) -> float:
        """A forward and a backward pass. Frozen matrices need no gradient, while attention needs two more passes."""
        return self._trees(matrix_passes=2, attention_passes=3)

    @property
    def step(self) -> float:
        """Sampling, the KL reference's pass, and the update."""
        return self.reading + (self.batch.hint_tokens - 1) * self.token + self.scoring + self.update

    def _trees(self, matrix_passes: int, attention_passes: int) -> float:
        matrices = self._matrix_operations(self.batch.prompt_tokens + self._hint_tokens, self._hint_tokens)
        attention = self._attention_operations(self._hint_tokens)
        return self._computing(self.batch.prompts * (matrix_passes * matrices + attention_passes * attention))

    @property
    def _hint_tokens(self) -> int:
        """Of all of one prompt's hints."""
        return self.batch.hints_each * self.batch.hint_tokens

    @property
    def _layer_weights(self) -> int:
        shape = self.model.shape
        return (
            shape.layers * sum(inputs * outputs for inputs, outputs in shape.linear_layers.values())
            + self.model.trained
        )

    @property
    def _output_weights(self) -> int:
        return self.model.shape.vocabulary * self.model.shape.width

    @property
    def _weight_bytes(self) -> int:
        """Of the weights that every pass reads. The embedding is only looked up."""
        return self.model.number_bytes * (self._layer_weights + self._output_weights)

    def _matrix_operations(self, tokens: int, tokens_with_logits: int) -> int:
        return 2 * (self._layer_weights * tokens + self._output_weights * tokens_with_logits)

    def _attention_operations(self, hint_tokens: int) -> float:
        shape = self.model.shape
        prompt_tokens = self.batch.prompt_tokens
        pairs = prompt_tokens**2 / 2 + hint_tokens * (prompt_tokens + self.batch.hint_tokens / 2)
        return 4 * shape.layers * shape.heads * shape.head_width * pairs

    def _moving(self, size: float) -> float:
        return size / self.ceilings.bytes_per_second

    def _computing(self, operations: float) -> float:
        return operations / self.ceilings.operations_per_second
