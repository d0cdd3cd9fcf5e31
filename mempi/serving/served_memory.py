"""A fitted memory, such as retrieval, in the place of a server's guide."""

from collections.abc import Sequence
from typing import Any

from mempi.errors import MempiError, TaskTooLongError
from mempi.guide.prompt import PromptFormat
from mempi.serving.adviser import BATCH, Shown
from mempi.types import Context, Guidance, Memory, Task


class ServedMemory:
    """An `Advising` that asks a memory, which stays frozen. `tokenizer` only counts its hints' tokens."""

    threshold = None
    # These two only size its batches.
    prompt = PromptFormat()
    batch_tokens = BATCH * prompt.max_prompt_tokens

    def __init__(self, memory: Memory, tokenizer: Any) -> None:
        self._memory = memory
        self.tokenizer = tokenizer

    def advise_batch(self, inputs: Sequence[Shown]) -> list[Guidance]:
        """The memory's guidance for a first attempt at each task."""
        # Some memories keep notes by task id. These ids recur, so the notes stay few.
        contexts = [
            Context(Task(f"served-{number}", task, observation=observation), observation, screenshot=screenshot)
            for number, (task, observation, screenshot) in enumerate(inputs)
        ]
        try:
            answers = self._memory.advise(contexts)
        except TaskTooLongError:
            raise
        except MempiError as error:  # such as its endpoint's outage, which must not be remembered as the input's fault
            raise RuntimeError(str(error)) from error
        return [
            Guidance(answer.text or None, answer.speak_probability) for answer, _ in zip(answers, inputs, strict=True)
        ]
