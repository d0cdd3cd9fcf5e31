"""The Gymnasium loop. Episodes go side by side: each at its own pace, or in batches for an agent that needs them."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

from mempi.agents.base import BaseAgent
from mempi.rollout.base import Advise, Rollout, WrapAgent
from mempi.rollout.dispatcher import DispatchedRollout
from mempi.rollout.gym.agent_timeout import with_timeout
from mempi.rollout.gym.batched_turns import BatchedTurns
from mempi.rollout.gym.env_pool import EnvPool
from mempi.rollout.gym.lone_turns import LoneTurns, acts_alone
from mempi.rollout.player import Player
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.suite import BaseSuite
from mempi.types import Agent, Context, Request, Step, Suite
from mempi.utils.background import DaemonThreads
from mempi.utils.hooks import with_defaults


class GymRollout(DispatchedRollout):
    """A suite and an agent. An exception in either ends an episode as a fault.

    `batch_size` episodes are in play at once. A memory is asked again after every `ask_every` steps, and with
    `ask_after_error` after an action that went wrong. A user's own agent has `timeout` seconds for each call.
    """

    has_turns = True

    def __init__(
        self,
        suite: Suite,
        agent: Agent,
        seed: int = 0,
        batch_size: int = 32,
        max_steps: int | None = None,
        ask_every: int | None = None,
        ask_after_error: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.suite = with_defaults(suite, BaseSuite)
        self.asks_during_episode = bool(ask_every or ask_after_error)
        self.seed = seed
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.ask_every = ask_every
        self.ask_after_error = ask_after_error
        self.timeout = timeout
        self.pool = EnvPool(self.suite, batch_size)
        self.threads = DaemonThreads()
        self.starts: dict[str, Context] = {}
        self.isolated: set[Request] = set()  # the agent's whole batch failed while these were in it
        self.advise: Advise | None = None
        self.acting_seconds = math.inf  # of the agent's last batch
        self._use_agent(agent)

    def with_agent(self, agent: Agent) -> "GymRollout":
        """A rollout with another agent, on this one's environments."""
        other = copy(self)
        other._use_agent(agent)
        return other

    def with_memory(self, advise: Advise | None, wrap: WrapAgent | None = None) -> Rollout:
        if not wrap and not (advise and self.asks_during_episode):
            return self
        other = copy(self)
        other.advise = advise
        other.deterministic = False
        if wrap:
            other.actor = wrap(self._agent)
            if other.actor is not self._agent:
                other.listeners = [with_defaults(other.actor, BaseAgent), *self.listeners]
                other._lone_agent = None
                other.resumable = False  # the memory may have changed since
        return other

    def asks_after(self, steps: Sequence[Step]) -> bool:
        is_periodic = self.ask_every is not None and len(steps) % self.ask_every == 0
        return is_periodic or (self.ask_after_error and steps[-1].error)

    def new_player(self) -> Player:
        return BatchedTurns(self) if self._lone_agent is None else LoneTurns(self, self._lone_agent)

    def close(self) -> None:
        self.pool.close()
        self.threads.close()

    def _use_agent(self, agent: Agent) -> None:
        self._lone_agent = agent if acts_alone(agent) else None
        agent = with_timeout(agent, self.timeout)
        hooks = with_defaults(agent, BaseAgent)
        self._agent = agent
        self.actor = agent  # the agent, or a memory that acts in its place
        self.listeners = [hooks]
        self.turns_at_once = hooks.turns_at_once or self.batch_size
        self.language_model = hooks.language_model
        self.deterministic = hooks.deterministic and self.suite.deterministic


def gym_scheduler(
    suite: Suite, agent: Agent, seed: int = 0, retries: int = 2, max_fault_share: float = 0.2, **options: Any
) -> Scheduler:
    """A scheduler on a new `GymRollout`, which gets the other options."""
    return Scheduler(GymRollout(suite, agent, seed, **options), seed, retries, max_fault_share)
