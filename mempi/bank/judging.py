"""Has a model say whether logged episodes succeeded, where the logs do not."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from mempi.bank.hinters.reflecting import MAX_SYSTEM_CHARS, conversation_traces
from mempi.bank.secrets import episode_without_secrets
from mempi.errors import require
from mempi.formats.logs.log_outcomes import PRESUMED, with_outcome
from mempi.formats.logs.outcomes import StatedOutcome
from mempi.llm.replies import read_reply
from mempi.types import MODEL_LABELLED, Episode, LanguageModel
from mempi.utils.progress import Progress
from mempi.utils.templates import fill

log = logging.getLogger(__name__)

TEMPLATE = """An agent worked on this task: {task}

{trace}

Did the agent do what the task needed, within its instructions? Go by what its actions and their results show, and \
not by what it claims. Give your reason in one sentence, then end with "Verdict: success" or "Verdict: failure"."""

MAX_TOKENS = 256
MAX_TRACE_CHARS = 24_000
MIN_STEP_CHARS = 100
EPISODES_PER_BATCH = 32
_VERDICT = re.compile(r"(?:verdict\W{1,6}|\A\W*(?=\w+\W*\Z))(success|failure)\b(?!\W+or\b)", re.I)


def judged(episodes: Sequence[Episode], judge: LanguageModel, success_reward: float = 1.0) -> list[Episode]:
    """The episodes, with the judge's outcome for each that states none. One that gets no verdict is left out."""
    places = [place for place, episode in enumerate(episodes) if episode.outcome_source == PRESUMED]
    labelled: dict[int, Episode] = {}
    progress = Progress("labelling episodes", len(places))
    for start in range(0, len(places), EPISODES_PER_BATCH):
        batch = places[start : start + EPISODES_PER_BATCH]
        conversations = [[{"role": "user", "content": _prompt(episodes[place])}] for place in batch]
        for place, reply in zip(batch, judge.complete(conversations, max_tokens=MAX_TOKENS), strict=True):
            if verdicts := _VERDICT.findall(read_reply(reply).text):
                success = verdicts[-1].lower() == "success"
                episode = with_outcome(episodes[place], StatedOutcome(success, success * success_reward))
                labelled[place] = replace(episode, outcome_source=MODEL_LABELLED)
        progress.advance(len(batch))
    require(
        labelled or not places,
        f'collect.judge gave no verdict on any of {len(places)} episodes; it must end with "Verdict: success" or '
        '"Verdict: failure", so choose a stronger model, or raise its thinking_tokens',
    )
    if places:
        successes = sum(episode.success for episode in labelled.values())
        log.info("%d episodes are %s, %d of them as successes", len(labelled), MODEL_LABELLED, successes)
    if len(labelled) < len(places):
        log.warning("%d episodes are left out: collect.judge gave no verdict on them", len(places) - len(labelled))
    kept = (labelled.get(place, episode) for place, episode in enumerate(episodes))
    return [episode for episode in kept if episode.outcome_source != PRESUMED]


def _prompt(episode: Episode) -> str:
    episode = episode_without_secrets(episode)
    limit = max(MAX_TRACE_CHARS // (2 * len(episode.steps) + 1), MIN_STEP_CHARS)
    every_step = {episode: range(1, len(episode.steps) + 1)}
    trace = conversation_traces([episode], every_step, MAX_SYSTEM_CHARS, limit, with_outcomes=False)
    return fill(TEMPLATE, task=episode.task.goal, trace=trace)
