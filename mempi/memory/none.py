"""The control: the bare agent."""

from collections.abc import Sequence

from mempi.memory.base import BaseMemory
from mempi.types import Context, Guidance


class NoMemory(BaseMemory):
    """Never speaks."""

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance() for _ in contexts]
