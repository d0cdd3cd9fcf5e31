"""A hinter that needs no model: it quotes the decisive actions, and what the agent saw after them."""

import re
from collections.abc import Sequence

from mempi.errors import require
from mempi.types import Episode, Hint, Step

MAX_ACTION_CHARS = 160
# An answer belongs to one task, and would mislead on the next.
_ENDING = re.compile(r"answer:|finish(\[|$)|send_msg_to_user\(", re.IGNORECASE)

_CALL = re.compile(r"[\w.-]+\(")


def decisive_steps(episode: Episode, limit: int) -> list[Step]:
    """The last steps that earned reward. Where only the final one did, the steps that led up to it count too."""
    steps = [step for step in episode.steps if step.admissible and not step.error and not _ENDING.match(step.action)]
    if episode.messages or episode.task.family == "log":
        steps = [step for step in steps if _CALL.match(step.action)] or steps  # in a chat, the calls did the work
    rewarded = [step for step in steps if step.reward > 0]
    sparse = episode.success and len(rewarded) <= 1
    return (steps if sparse else rewarded)[-limit:]


class QuotingHinter:
    """Quotes each task's best episode. With `partial`, that may be one that made progress and then failed."""

    def __init__(self, max_steps: int = 4, partial: bool = False, observations: bool = True) -> None:
        require(max_steps > 0, f"hinter.max_steps must be above 0, not {max_steps}")
        self.max_steps = max_steps
        self.partial = partial
        self.observations = observations  # in a text world, a second hint says what the agent saw

    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        return [self._quote(max(each, key=lambda episode: episode.merit)) for each in tries]

    def _quote(self, best: Episode) -> list[Hint]:
        steps = decisive_steps(best, self.max_steps) if best.success or self.partial else []
        if not steps:
            return []
        actions = ", then ".join(" ".join(step.action.split())[:MAX_ACTION_CHARS] for step in steps)
        # Pages and the output of commands and tools are not sentences, and case matters in a command.
        if best.messages or best.task.family != "text":
            return [Hint(actions, (best,), "plan")]
        seen = " ".join(_first_sentence(step.result) for step in steps[-2:])
        plan = Hint(f"{actions[0].upper()}{actions[1:]}.", (best,), "plan")
        return [plan, Hint(seen.strip(), (best,), "observation")] if self.observations else [plan]


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.!?]) ", " ".join(text.split()), maxsplit=1)[0]
