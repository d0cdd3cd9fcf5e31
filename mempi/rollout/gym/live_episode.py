"""One episode in play: its environment, and what has happened so far."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from mempi.rollout.faults import cause_of, fault_kind_of
from mempi.rollout.gym.step_result import is_plain_win, read_flag, read_reward, reports_error
from mempi.rollout.player import Job
from mempi.rollout.timed_call import TimedCall
from mempi.types import Context, Episode, Observation, Outcome, Step, Task, Turn
from mempi.utils.seeding import derive_seed


@dataclass
class LiveEpisode:
    """An unfinished episode. `begin` and `step` call the environment, and may run in another thread."""

    job: Job
    max_steps: int | None = None
    env: Any = None
    start: str = ""
    observation: Observation = field(default=Observation(""))
    steps: list[Step] = field(default_factory=list)
    seconds: float = 0.0
    cost: float = 0.0
    id: str = field(default_factory=lambda: uuid4().hex)
    is_ready: bool = False  # the environment has answered, and the agent has not yet been asked
    agent_had_turn: bool = False
    pending: "Future[Episode | None]" = field(default_factory=Future)  # of the last call of `begin` or `step`
    reply: TimedCall | None = None  # while the agent is asked for this turn alone

    def __post_init__(self) -> None:
        self.request = request = self.job.request
        self.task = Task(request.task_id, "")
        self.hint = request.hint or (request.prefix[-1].hint if request.prefix else None)

    @property
    def context(self) -> Context:
        """What a memory would be shown now."""
        shown = self.observation
        return Context(self.task, shown.text, history=tuple(self.steps), screenshot=shown.screenshot)

    @property
    def turn(self) -> Turn:
        """What the agent is shown now."""
        temperature = self.request.temperature
        seed = derive_seed(self.request.seed, self.task.id, len(self.steps)) if temperature else 0
        return Turn(self.task, self.start, tuple(self.steps), self.observation, self.hint, temperature, seed, self.id)

    def begin(self, inner_id: str, seed: int, exact: bool) -> None:
        """Resets the environment to the task that its suite calls `inner_id`, and replays the request's prefix.

        `exact` demands that a replayed prefix shows what it showed the first time.
        """
        seen, info = self.env.reset(seed=seed, options={"task_id": inner_id})
        self.task = Task(self.task.id, seen["goal"], info.get("family", "text"))
        self.start = seen["text"]
        self.observation = _observation(seen)
        for step in self.request.prefix:
            if self.step(step.action) or (exact and self.observation.text != step.result):
                raise RuntimeError(f"replaying {step.action!r} gave another result")
            self.steps[-1] = replace(self.steps[-1], hint=step.hint, tokens=step.tokens)

    def step(self, action: str) -> Episode | None:
        """Takes the action, and returns the episode if that ends it."""
        listed = self.observation.actions
        started = time.monotonic()
        tokens = getattr(action, "tokens", 0)
        self.cost += getattr(action, "cost", 0.0)
        action = str.__str__(action)
        seen, reward, terminated, truncated, info = self.env.step(action)
        self.seconds += time.monotonic() - started
        reward = read_reward(reward)
        if not math.isfinite(self._score + reward):
            raise ValueError("the sum of the rewards overflows")
        terminated = read_flag("terminated", terminated)
        truncated = read_flag("truncated", truncated)
        looks_valid = action in listed if listed else bool(action)
        admissible = read_flag('info["understood"]', info.get("understood", looks_valid))
        self.observation = _observation(seen)
        error = reports_error(info.get("error")) or not admissible
        self.steps.append(Step(action, seen["text"], reward, admissible, error, self.hint, tokens))
        if not (terminated or truncated or len(self.steps) == self.max_steps):
            return None
        if "success" in info:
            won = read_flag('info["success"]', info["success"])
        else:
            won = terminated and is_plain_win(reward, self._score)
        # An episode that was cut short shows plainly that it is not done.
        looks_solved = info.get("looks_solved") if terminated else False
        return replace(
            self._end("success" if won else "failure", _text(info.get("feedback"))),
            looks_solved=None if looks_solved is None else read_flag('info["looks_solved"]', looks_solved),
            answer=_text(info.get("answer")),
        )

    def fault(self, source: str, error: BaseException) -> Episode:
        """The episode so far, ended by an error in `source`."""
        return replace(self._end("fault", cause_of(error, source)), fault_kind=fault_kind_of(error))

    @property
    def _score(self) -> float:
        return sum(step.reward for step in self.steps)

    def _end(self, outcome: Outcome, feedback: str | None) -> Episode:
        steps = tuple(self.steps)
        hint = self.request.hint
        return Episode(
            self.task, self.start, steps, outcome, self._score, hint, feedback, seconds=self.seconds, cost=self.cost
        )


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _observation(seen: Mapping[str, Any]) -> Observation:
    return Observation(seen["text"], tuple(seen.get("actions", ())), seen.get("screenshot") or None)
