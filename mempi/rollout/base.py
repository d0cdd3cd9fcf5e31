"""The boundary between mempi and the world. Nothing above it knows about turns, and nothing below it about ranks."""

from collections.abc import Callable, Generator, Sequence

from mempi.errors import require
from mempi.rollout.suite import BaseSuite
from mempi.types import Agent, Context, Episode, Guidance, LanguageModel, Request, Step
from mempi.utils.hooks import HasHooks

# Each yields results as they are ready, with the place of their task or request.
Opened = Generator[tuple[int, Context | Episode], None, None]
Played = Generator[tuple[int, Episode], None, None]

Advise = Callable[[Sequence[Context]], Sequence[Guidance]]
WrapAgent = Callable[[Agent], Agent]


class Rollout(HasHooks):
    """Plays tasks with hints. It tries each once: the `Scheduler` retries faults, and reuses what is known."""

    suite: BaseSuite  # lists the tasks
    deterministic: bool = False  # the same request always gives the same episode
    has_turns: bool = False  # mempi runs the agent's loop, so a memory can act in the agent's place
    asks_during_episode: bool = False  # the memory is asked again after the start
    resumable: bool = True  # an episode that was played before an interruption still stands after it
    language_model: LanguageModel | None = None  # the agent's, lent to the memories that reflect

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        """How each task starts, or a fault where it cannot be started."""
        raise NotImplementedError

    def play(self, requests: Sequence[Request]) -> Played:
        """An episode for each request. Closing the generator abandons those that are under way."""
        raise NotImplementedError

    def with_memory(self, advise: Advise | None, wrap: WrapAgent | None = None) -> "Rollout":
        """A rollout in which a memory takes part during the episodes, or this one if it has no part in them.

        `advise` answers when a later hint is due, and `wrap` gives the agent that acts in the real one's place.
        """
        require(wrap is None, "a memory that acts needs the agent's turns, and this agent runs its own loop")
        return self

    def asks_after(self, steps: Sequence[Step]) -> bool:
        """Whether a memory is asked again once an episode has taken those steps."""
        return False

    def close(self) -> None:
        """Stops whatever the rollout has started."""
