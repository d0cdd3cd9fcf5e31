"""A guide as a memory."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from mempi.errors import MempiError, TaskTooLongError, require
from mempi.guide.backbone import check_backbone
from mempi.guide.guide import Guide
from mempi.guide.storage import fingerprint, read_settings
from mempi.memory.base import BaseMemory, Tally
from mempi.memory.llm_hints import usable
from mempi.models.checks import check_language_model
from mempi.models.freeing import drop_model
from mempi.models.tokens import encode_text
from mempi.types import Bank, Context, Entry, Guidance
from mempi.utils.seeding import derive_seed


def check_policy(model: str) -> None:
    """Refuses a model that a baseline could not train, before the guide's training is paid for."""
    check_backbone(model)
    check_language_model(model)


def tally_hints(tally: Tally, guide: Guide, contexts: Sequence[Context], hints: Sequence[str | None]) -> None:
    """Counts each hint in `tally`, with its prompt's tokens and its own. An abstention (None) counts as usable."""
    for context, hint in zip(contexts, hints, strict=True):
        tokens = len(guide.encode(*context.shown)) + len(encode_text(guide.tokenizer, hint or ""))
        tally.add(tokens, hint is None or usable(hint))


def fits(guide: Guide, task: str, observation: str, screenshot: bytes | None = None) -> bool:
    """Whether the guide can read the task."""
    try:
        guide.encode(task, observation, screenshot)
    except TaskTooLongError:
        return False
    return True


def trainable(guide: Guide, bank: Bank, tally: Tally) -> list[Entry]:
    """The entries whose tasks the guide can read. The others are counted in `tally`."""
    kept = [entry for entry in bank if fits(guide, entry.task, entry.observation, entry.screenshot)]
    tally.long_examples += len(bank) - len(kept)
    return kept


class GuideMemory(BaseMemory):
    """The guide at `path`, or else the one in the folder `stage` of a training `run`.

    On a later attempt it always speaks, and samples its hint at `later_temperature`.
    """

    tally: Tally

    def __init__(
        self,
        path: str | None = None,
        stage: str = "guide",
        always_speak: bool = False,
        device: str = "auto",
        dtype: str = "auto",
        run: Path | None = None,
        later_temperature: float = 1.0,
        retry_temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        if path:
            self.folder = Path(path)
            read_settings(self.folder)
        elif run:
            self.folder = run / stage
        else:
            raise MempiError("a guide is needed: give run=<a training run's folder>, or memory.<name>.path=<a guide>")
        require(min(later_temperature, retry_temperature) >= 0, "a temperature cannot be negative")
        self.starts_from = self.folder
        self._threshold = 0.0 if always_speak else None
        self._device = device
        self._dtype = dtype
        self.seed = seed
        self._later_temperature = later_temperature
        self.retry_temperature = retry_temperature
        self.tally = Tally()

    @cached_property
    def guide(self) -> Guide:
        """The model, loaded on first use."""
        return Guide.from_pretrained(self.folder, self._device, self._dtype)

    def fingerprint(self) -> str:
        return fingerprint(self.folder)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        if attempt := max((context.attempt for context in contexts), default=0):
            return self.write(contexts, 0.0, self._later_temperature, derive_seed(self.seed, attempt))
        return self.write(contexts, self._threshold)

    def write(
        self, contexts: Sequence[Context], threshold: float | None, temperature: float = 0.0, seed: int = 0
    ) -> list[Guidance]:
        """Runs the guide on each context, and counts its tokens.

        It speaks where its probability of speaking reaches `threshold`: 0 is always, and None is the guide's own.
        """
        given = self.guide.advise_batch([context.shown for context in contexts], threshold, temperature, seed)
        tally_hints(self.tally, self.guide, contexts, [each.text for each in given])
        return given

    def save(self, folder: Path) -> None:
        self.guide.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        """Switches to the guide in `folder`. Its weights are read on next use."""
        read_settings(Path(folder))
        self.close()
        self.folder = Path(folder)

    def open(self) -> Guide:
        return self.guide

    def close(self) -> None:
        """Frees the model, so that a comparison holds one guide at a time."""
        drop_model(self, "guide")
