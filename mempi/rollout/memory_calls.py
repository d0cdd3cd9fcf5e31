"""Calls into a memory while tasks are played, so that its trouble is neither another task's nor the agent's."""

import traceback
from collections.abc import Sequence
from typing import Any

from mempi.errors import MempiError, TaskTooLongError, describe, require
from mempi.types import Agent, Context, Guidance, Memory, Turn
from mempi.utils.secrets import hide_secrets


def advise_what_fits(memory: Memory, contexts: Sequence[Context]) -> tuple[list[Guidance], set[str]]:
    """The memory's guidance for each context, and the ids of the tasks that were too long for it and got no hint."""
    try:
        given = list(memory.advise(contexts))
    except TaskTooLongError:
        if len(contexts) <= 1:
            return [Guidance() for _ in contexts], {context.task.id for context in contexts}
        # Halving finds the long ones, and keeps the others in batches.
        middle = len(contexts) // 2
        first, first_long = advise_what_fits(memory, contexts[:middle])
        second, second_long = advise_what_fits(memory, contexts[middle:])
        return first + second, first_long | second_long
    sound = len(given) == len(contexts) and all(isinstance(getattr(each, "text", 0), str | None) for each in given)
    require(sound, "a memory's advise must return one Guidance for each context")
    return list(map(_without_secrets, given)), set()


def _without_secrets(guidance: Guidance) -> Guidance:
    hidden = guidance.text and hide_secrets(guidance.text)
    if hidden == guidance.text:
        return guidance
    return Guidance(hidden, getattr(guidance, "speak_probability", None))


def acting_for(memory: Any, agent: Agent) -> Agent:
    """The agent that a memory with a `wrap` hook puts in the real one's place."""
    actor = memory.wrap(agent)
    return agent if actor is agent else _Actor(actor, agent)


class _Actor:
    """The loop makes faults of an agent's exceptions. One of the memory's own would count against the agent."""

    deterministic = False

    def __init__(self, actor: Agent, agent: Agent) -> None:
        self._actor = actor
        self._agent = agent

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        try:
            return self._actor.act(turns)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            if isinstance(error, MempiError) or any(frame.f_locals.get("self") is self._agent for frame, _ in frames):
                raise
            raise MempiError(f"acting for the agent, it raised {describe(error)}") from error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actor, name)
