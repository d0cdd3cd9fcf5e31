"""A guide as a memory."""

from collections.abc import Sequence
from pathlib import Path

from mempi.errors import MempiError
from mempi.guide.guide import Guide
from mempi.guide.storage import read_settings
from mempi.types import Context, Guidance


class GuideMemory:
    """The guide at `path`, or else the one in the folder `stage` of a training `run`."""

    def __init__(
        self,
        path: str | None = None,
        stage: str = "guide",
        always_speak: bool = False,
        device: str = "auto",
        dtype: str = "auto",
        run: Path | None = None,
    ) -> None:
        if path:
            self.folder = Path(path)
            read_settings(self.folder)
        elif run:
            self.folder = run / stage
        else:
            raise MempiError("a guide is needed: give run=<a training run's folder>, or memory.<name>.path=<a guide>")
        self._threshold = 0.0 if always_speak else None
        self._device, self._dtype = device, dtype
        self._guide: Guide | None = None

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        self._guide = self._guide or Guide.from_pretrained(self.folder, self._device, self._dtype)
        return self._guide.advise_batch([context.shown for context in contexts], self._threshold)

    def close(self) -> None:
        """Frees the model, so that a comparison holds one guide at a time."""
        self._guide = None
