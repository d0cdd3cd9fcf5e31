"""A few logged episodes as they were read, for a dry run to show before anything is paid for."""

from collections.abc import Iterator, Sequence

from mempi.bank.bank import build_bank
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.bank.secrets import episodes_without_secrets
from mempi.types import Episode, Hinter
from mempi.utils.text import clipped, one_line

EPISODES = 3
STEPS = 6
TASK_CHARS = 200
STEP_CHARS = 70
INDENT = " " * 9  # as far as a check's name


def preview_lines(episodes: Sequence[Episode], hinter: Hinter | None, has_judge: bool = False) -> Iterator[str]:
    """The task, the steps, the outcome and the hint of each episode that is shown. Only the quoting hinter is run."""
    for episode in episodes_without_secrets(_sample(episodes)):
        yield f"{INDENT}task: {_short(episode.task.goal, TASK_CHARS)}"
        if has_judge and episode.outcome_source:
            ending = ["outcome: none is stated, so collect.judge will decide it, and with it the hint"]
        else:
            ending = [f"outcome: {_outcome(episode)}", f"hint: {_hint(episode, hinter)}"]
        for line in (*_step_lines(episode), *ending):
            yield f"{INDENT}  {line}"


def _sample(episodes: Sequence[Episode]) -> list[Episode]:
    """The first success and the first failure, then the first episodes of other tasks, then any."""
    by_outcome: dict[bool, Episode] = {}
    by_task: dict[str, Episode] = {}
    for episode in episodes:
        by_outcome.setdefault(episode.success, episode)
        by_task.setdefault(episode.task.id, episode)
    for episode in by_outcome.values():
        by_task.pop(episode.task.id, None)
    candidates = [*by_outcome.values(), *by_task.values(), *episodes[:EPISODES]]
    return list({id(episode): episode for episode in candidates}.values())[:EPISODES]


def _step_lines(episode: Episode) -> Iterator[str]:
    for number, step in enumerate(episode.steps[:STEPS], 1):
        result = f" -> {_short(step.result, STEP_CHARS)}" if step.result else ""
        yield f"{number}. {_short(step.action, STEP_CHARS)}{result}{' (failed)' if step.error else ''}"
    if len(episode.steps) > STEPS:
        yield f"and {len(episode.steps) - STEPS} more steps"


def _outcome(episode: Episode) -> str:
    if episode.outcome_source:
        return f"none is stated, so it counts as a {episode.outcome}"
    return f"{episode.outcome}, score {episode.score:g}"


def _hint(episode: Episode, hinter: Hinter | None) -> str:
    if not isinstance(hinter, QuotingHinter):
        return "your hinter writes it during the run"
    return " | ".join(one_line(entry.hint) for entry in build_bank([episode], hinter)) or "none"


def _short(text: str, limit: int) -> str:
    return clipped(one_line(text), limit)
