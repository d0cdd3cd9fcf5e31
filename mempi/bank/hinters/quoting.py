"""A hinter that needs no model: it quotes the decisive actions, and what the agent saw after them."""

import re
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace

from mempi.agents.parsing import WHOLE_REPLY
from mempi.bank.hinters.procedures import MAX_ACTION_CHARS, is_tool_call, procedure
from mempi.errors import MempiError, require
from mempi.formats.messages import read_dialogue, read_messages
from mempi.types import Episode, Hint, Step

# An answer belongs to one task, and would mislead on the next.
_ENDING = re.compile(r"answer:|finish(\[|$)|send_msg_to_user\(", re.IGNORECASE)

_CALL = re.compile(r"[\w.-]+\(")


def decisive_steps(episode: Episode, limit: int, skip: re.Pattern[str] | None = None) -> list[Step]:
    """The last steps that earned reward. Where only the final one did, the steps that led up to it count too."""
    steps = [step for step in episode.steps if step.admissible and not step.error and not _ENDING.match(step.action)]
    steps = [step for step in steps if step.action.strip() and not (skip and skip.match(step.action))]
    if episode.is_conversation:
        steps = _without_talk(episode, steps) or steps
    rewarded = [step for step in steps if step.reward > 0]
    # An agent's own loop has one score, which stands at its last step.
    is_scored_as_a_whole = episode.is_conversation and episode.score != 0
    sparse = (episode.success or is_scored_as_a_whole) and len(rewarded) <= 1
    return (steps if sparse else rewarded)[-limit:]


class QuotingHinter:
    """Quotes each task's best episode. With `partial`, that may be one that made progress and then failed.

    From a log or an agent's own loop, the hint is the procedure without that case's values, unless `verbatim` is set.
    Actions that begin with a match of `skip` are left out.
    """

    def __init__(
        self,
        max_steps: int = 4,
        partial: bool = False,
        observations: bool = True,
        verbatim: bool = False,
        skip: str | None = None,
    ) -> None:
        require(max_steps > 0, f"hinter.max_steps must be above 0, not {max_steps}")
        self.max_steps = max_steps
        self.partial = partial
        self.observations = observations  # in a text world, a second hint says what the agent saw
        self.verbatim = verbatim
        try:
            self.skip = re.compile(skip) if skip else None
        except (re.error, TypeError) as error:
            raise MempiError(f"hinter.skip={skip!r} is not a regular expression: {error}") from error

    def with_partial(self) -> "QuotingHinter":
        """This hinter, with `partial` set."""
        hinter = copy(self)
        hinter.partial = True
        return hinter

    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        if self.verbatim:
            return [self._quote(max(each, key=lambda episode: episode.merit)) for each in tries]
        with_tools = {_instructions(episode) for each in tries for episode in each if _calls_tools(episode)} - {""}
        return [self._hints(each, with_tools) for each in tries]

    def retell(self, episode: Episode) -> list[Hint]:
        """Hints that would have the agent do again what it did. Those of a failure show the critic what to avoid."""
        if episode.task.family in WHOLE_REPLY:  # all that the agent did was to answer this one task
            return []
        if episode.success:
            return self.write([[episode]])[0]
        # An excerpt of a long reply is not what earned the score.
        if any(len(step.action) > MAX_ACTION_CHARS and not is_tool_call(step) for step in episode.steps):
            return []
        if len(episode.steps) <= self.max_steps:
            episode = replace(episode, outcome="success", steps=tuple(replace(s, reward=0.0) for s in episode.steps))
        return [hint for hint in self.with_partial().write([[episode]])[0] if hint.kind == "plan"]

    def _hints(self, episodes: Sequence[Episode], with_tools: Collection[str]) -> list[Hint]:
        """`with_tools` has the system prompts of agents that act through tools, whose replies are only talk."""
        ranked = sorted(episodes, key=lambda episode: episode.merit, reverse=True)
        if not ranked[0].is_conversation:
            return self._quote(ranked[0])
        has_tools = any(map(_calls_tools, episodes))
        for episode in ranked:
            only_talks = not _calls_tools(episode) and (has_tools or _instructions(episode) in with_tools)
            if only_talks or not (episode.success or (self.partial and not ranked[0].success)):
                continue
            if text := procedure(episode, decisive_steps(episode, len(episode.steps), self.skip), self.max_steps):
                return [Hint(text, (episode,), "plan")]
        return []

    def _quote(self, best: Episode) -> list[Hint]:
        steps = decisive_steps(best, self.max_steps, self.skip) if best.success or self.partial else []
        if not steps:
            return []
        actions = ", then ".join(" ".join(step.action.split())[:MAX_ACTION_CHARS] for step in steps)
        # Pages and the output of commands and tools are not sentences, and case matters in a command.
        if best.messages or best.task.family != "text":
            return [Hint(actions, (best,), "plan")]
        seen = " ".join(_first_sentence(step.result) for step in steps[-2:])
        plan = Hint(f"{actions[0].upper()}{actions[1:]}.", (best,), "plan")
        return [plan, Hint(seen.strip(), (best,), "observation")] if self.observations else [plan]


class RetellingHinter:
    """Gives `QuotingHinter.retell` the form of a hinter."""

    def __init__(self, quoting: QuotingHinter) -> None:
        self._quoting = quoting

    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        return [[hint for episode in episodes for hint in self._quoting.retell(episode)] for episodes in tries]


def _without_talk(episode: Episode, steps: Sequence[Step]) -> list[Step]:
    """In a chat, the calls and the commands did the work."""
    if not episode.messages:
        return [step for step in steps if _CALL.match(step.action)]
    talk = read_dialogue(read_messages(episode.messages), episode.task.goal).talk
    return [step for step in steps if _CALL.match(step.action) or step.action not in talk]


def _calls_tools(episode: Episode) -> bool:
    return bool(episode.messages) and any(map(is_tool_call, episode.steps))


def _instructions(episode: Episode) -> str:
    return read_dialogue(read_messages(episode.messages)).instructions


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.!?]) ", " ".join(text.split()), maxsplit=1)[0]
