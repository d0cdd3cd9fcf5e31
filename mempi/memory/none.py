"""The control: the bare agent."""

from collections.abc import Sequence

from mempi.types import Context, Guidance


class NoMemory:
    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance() for _ in contexts]
