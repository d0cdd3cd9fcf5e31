"""The base class of a memory, with every hook that a comparison uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from mempi.types import Agent, Bank, Context, Episode, Guidance, Reply
from mempi.utils.hooks import HasHooks, optional_hook

if TYPE_CHECKING:
    from mempi.rollout.training_rollouts import TrainingRollouts

# Mem0's caveat. The table marks the row that has it, in this release's results and in earlier ones.
NO_EXTRACTION = "stored its hints as they are, without Mem0's fact extraction"


@dataclass
class Tally:
    """Usage of the memory's own model: tokens read and written, outputs, and how many outputs were unusable."""

    tokens: int = 0
    outputs: int = 0
    unusable: int = 0
    long_examples: int = 0  # left out of its training, as their tasks did not fit its prompt
    refused: int = 0  # of the unusable outputs, those whose prompt the server would not take

    def add(self, tokens: int, usable: bool = True) -> None:
        """Counts one output."""
        self.tokens += tokens
        self.outputs += 1
        self.unusable += not usable

    def add_reply(self, reply: Reply, usable: bool) -> None:
        """Counts a language model's reply."""
        self.add(reply.tokens, usable and not reply.refused)
        self.refused += reply.refused


class BaseMemory(HasHooks):
    """A `Memory` with its optional hooks. Only `advise` is needed.

    A comparison calls `fit` and `save`, or `load`; then `open` and `attach`; `advise` for the tasks, with `observe`
    after each if the memory is online; and at last `measure` and `close`.
    """

    needs_bank: bool = True  # False: `fit` is given an empty one, and none is collected for it
    retry_temperature: float = 0.0  # of the agent, after its first attempt
    starts_from: Path | None = None  # a trained guide's folder; what that guide cost counts as this memory's

    # These go into the memory's row of results.json.
    tally: Tally | None = None
    caveat: str | None = None  # finishes a sentence that starts with the memory's name, under the table
    settings: Mapping[str, Any] = MappingProxyType({})  # the options that it chose
    tried: Sequence[Mapping[str, Any]] = ()  # those that it compared on validation, each with its success
    probes: Mapping[str, Sequence[float]] = MappingProxyType({})  # success by kind over time, to measure forgetting

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """Guidance for each context. After a `TaskTooLongError` it is asked again, without the tasks that cause it."""
        raise NotImplementedError

    @optional_hook
    def fit(self, bank: Bank, play: "TrainingRollouts") -> None:
        """Learns from the bank, and from any training and validation tasks that it plays."""

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int | None:
        """The most that `fit` plays, which a run's budget keeps back for it. None: as many as Stage 2 plays."""
        return 0

    @optional_hook
    def save(self, folder: Path) -> None:
        """Writes what `load` needs."""

    @optional_hook
    def load(self, folder: Path) -> None:
        """Takes the place of `fit` when a comparison resumes, and for `compare.fitted`."""

    def fingerprint(self) -> str:
        """Changes when a file that the memory reads does, so that an unfinished comparison plays it again."""
        return ""

    def open(self) -> object:
        """Loads its models, so that this is not timed as part of `advise`."""
        return None

    def close(self) -> None:
        """Frees its models."""

    def attach(self, play: "TrainingRollouts") -> None:
        """Gives it a way to play outside `fit`, as it may need to check what it learns online."""

    @optional_hook
    def wrap(self, agent: Agent) -> Agent:
        """The agent that acts in the real one's place. Such a memory needs the Gymnasium loop."""
        return agent

    @optional_hook
    def observe(self, episode: Episode) -> None:
        """Learns from the attempt that counted, once its task is scored. Called only if the memory is online."""

    def observe_attempts(self, attempts: Sequence[Episode]) -> None:
        """Called before `observe`, with all the task's attempts."""

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> Mapping[str, Any]:
        """Extra metrics of the memory's own, from the tasks that it was tested on."""
        return {}
