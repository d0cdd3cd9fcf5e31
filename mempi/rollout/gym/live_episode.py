"""One episode in play: its environment, and what has happened so far."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mempi.errors import BrokenTaskError, first_line
from mempi.types import Context, Episode, Observation, Outcome, Step, Task, Turn
from mempi.utils.seeding import derive_seed


@dataclass(frozen=True)
class Request:
    """With a `prefix`, the episode replays those steps and gets its hint after them."""

    task_id: str
    hint: str | None = None
    prefix: tuple[Step, ...] = ()
    temperature: float = 0.0  # of the agent
    seed: int = 0


@dataclass
class LiveEpisode:
    request: Request
    max_steps: int | None = None
    env: Any = None
    start: str = ""
    observation: Observation = field(default=Observation(""))
    steps: list[Step] = field(default_factory=list)
    seconds: float = 0.0

    def __post_init__(self) -> None:
        request = self.request
        self.task = Task(request.task_id, "")
        self.hint = request.hint or (request.prefix[-1].hint if request.prefix else None)

    @property
    def context(self) -> Context:
        shown = self.observation
        return Context(self.task, shown.text, history=tuple(self.steps), screenshot=shown.screenshot)

    @property
    def turn(self) -> Turn:
        temperature = self.request.temperature
        seed = derive_seed(self.request.seed, self.task.id, len(self.steps)) if temperature else 0
        return Turn(self.task, self.start, tuple(self.steps), self.observation, self.hint, temperature, seed)

    def begin(self, inner_id: str, seed: int, exact: bool) -> None:
        """`exact` demands that a replayed prefix shows what it showed the first time."""
        seen, info = self.env.reset(seed=seed, options={"task_id": inner_id})
        self.task = Task(self.task.id, seen["goal"], info.get("family", "text"))
        self.start = seen["text"]
        self.observation = _observation(seen)
        for step in self.request.prefix:
            if self.step(step.action) or (exact and self.observation.text != step.result):
                raise RuntimeError(f"replaying {step.action!r} gave another result")
            self.steps[-1] = replace(self.steps[-1], hint=step.hint, tokens=step.tokens)

    def step(self, action: str) -> Episode | None:
        listed = self.observation.actions
        started = time.monotonic()
        action, tokens = str.__str__(action), getattr(action, "tokens", 0)
        seen, reward, terminated, truncated, info = self.env.step(action)
        self.seconds += time.monotonic() - started
        admissible = bool(info.get("understood", action in listed if listed else action))
        self.observation = _observation(seen)
        error = bool(info.get("error")) or not admissible
        self.steps.append(Step(action, seen["text"], float(reward), admissible, error, self.hint, tokens))
        if not (terminated or truncated or len(self.steps) == self.max_steps):
            return None
        won = info.get("success", terminated and reward > 0)
        # An episode that was cut short shows plainly that it is not done.
        looks_solved = info.get("looks_solved") if terminated else False
        return replace(
            self._end("success" if won else "failure", info.get("feedback")),
            looks_solved=None if looks_solved is None else bool(looks_solved),
            answer=None if info.get("answer") is None else str(info["answer"]),
        )

    def fault(self, source: str, error: BaseException) -> Episode:
        return self._end("fault", f"{source}: {type(error).__name__}: {first_line(error)}")

    def _end(self, outcome: Outcome, feedback: str | None) -> Episode:
        steps = tuple(self.steps)
        score = sum(step.reward for step in self.steps)
        return Episode(self.task, self.start, steps, outcome, score, self.request.hint, feedback, seconds=self.seconds)


def broken_task(episode: Episode) -> str:
    """Why the task cannot be played, if that is what the fault was. From a worker, an error comes as text."""
    return (episode.feedback or "").partition(f"{BrokenTaskError.__name__}: ")[2] if episode.fault else ""


def _observation(seen: Mapping[str, Any]) -> Observation:
    return Observation(seen["text"], tuple(seen.get("actions", ())), seen.get("screenshot") or None)
