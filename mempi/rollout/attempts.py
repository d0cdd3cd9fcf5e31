"""A task's attempts under a budget. What only a hidden check knows decides neither a retry nor which attempt counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mempi.rollout.memory_calls import acting_for, advise_what_fits
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Episode, Guidance, Memory, Request
from mempi.utils.hooks import provides
from mempi.utils.seeding import derive_seed


@dataclass(frozen=True)
class Budget:
    """How often a task may be attempted."""

    attempts: int = 1
    tokens: int | None = None  # no attempt begins once the agent has spent this many on the task
    confidence: float = 0.65  # where the environment gives no signal, attempts end at this much agreement
    oracle: bool = False  # the hidden outcome is the signal


ONE_ATTEMPT = Budget()


@dataclass(frozen=True)
class Trial:
    """A task's attempts, and which of them counts."""

    attempts: tuple[Episode, ...]
    counted: int = 0

    @property
    def episode(self) -> Episode:
        """The attempt that counts."""
        return self.attempts[self.counted]


def play_trials(
    scheduler: Scheduler,
    memory: Memory,
    starts: Sequence[Context],
    budget: Budget = ONE_ATTEMPT,
    label: str = "episodes",
    temperature: float = 0.0,
    seed: int = 0,
) -> list[Trial]:
    """Attempts each task with the memory's hints. Later attempts use its `retry_temperature`, if higher."""
    contexts: dict[str, Context] = {}  # of the attempt under way
    advise = partial(_advise, memory, contexts)
    wrap = partial(acting_for, memory) if provides(memory, "wrap") else None
    rollout = scheduler.rollout.with_memory(advise, wrap)
    played: dict[str, list[Episode]] = {start.task.id: [] for start in starts}
    for attempt in range(budget.attempts):
        contexts.clear()
        contexts |= {
            task_id: replace(start, attempt=attempt, earlier=tuple(_seen(each, budget) for each in played[task_id]))
            for start in starts
            if not _over(played[task_id := start.task.id], budget)
        }
        if not contexts:
            break
        its_temperature = max(temperature, getattr(memory, "retry_temperature", 0.0) if attempt else 0.0)
        its_seed = derive_seed(scheduler.seed, seed, attempt) if its_temperature else 0
        hints = [guidance.text or None for guidance in advise(list(contexts.values()))]
        requests = [
            Request(task_id, hint, (), its_temperature, its_seed) for task_id, hint in zip(contexts, hints, strict=True)
        ]
        its_label = f"{label}, attempt {attempt + 1}" if attempt else label
        for task_id, episode in zip(contexts, scheduler.play(requests, its_label, rollout), strict=True):
            played[task_id].append(episode)
    return [Trial(tuple(each), _counted([_seen(e, budget) for e in each])) for each in played.values()]


def confidence(attempts: Sequence[Episode]) -> float:
    """The leading answer's share of the votes, with one vote set aside for an answer not yet seen."""
    return max(Counter(map(_answer, attempts)).values()) / (len(attempts) + 1)


def _advise(memory: Memory, starts: dict[str, Context], contexts: Sequence[Context]) -> list[Guidance]:
    told = [replace(c, attempt=starts[c.task.id].attempt, earlier=starts[c.task.id].earlier) for c in contexts]
    given, _ = advise_what_fits(memory, told)
    return given


def _seen(episode: Episode, budget: Budget) -> Episode:
    if episode.fault:
        return episode
    if budget.oracle:
        return replace(episode, looks_solved=episode.success)
    steps = tuple(replace(step, reward=0.0) for step in episode.steps)
    return replace(
        episode, steps=steps, outcome="success" if episode.looks_solved else "failure", score=0.0, feedback=None
    )


def _over(attempts: Sequence[Episode], budget: Budget) -> bool:
    if not attempts:
        return False
    last = _seen(attempts[-1], budget)
    spent = budget.tokens is not None and sum(each.tokens for each in attempts) >= budget.tokens
    agreed = last.looks_solved is None and confidence(attempts) >= budget.confidence
    return bool(last.fault or last.looks_solved or spent or agreed)


def _counted(seen: Sequence[Episode]) -> int:
    """A later attempt takes the place of an earlier one only on evidence."""
    if seen[-1].fault or seen[-1].looks_solved:
        return len(seen) - 1
    votes = Counter(_answer(each) for each in seen if each.looks_solved is None)
    return max(range(len(seen)), key=lambda i: votes[_answer(seen[i])] if seen[i].looks_solved is None else 0)


def _answer(episode: Episode) -> object:
    return episode.answer if episode.answer is not None else tuple(step.action for step in episode.steps)
