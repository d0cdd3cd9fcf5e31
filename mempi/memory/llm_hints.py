"""Asking a language model for a hint or a reflection, and telling whether what came back can be used."""

from collections.abc import Sequence
from typing import Any

from mempi.agents.sentences import complete_sentences
from mempi.bank.hinters.reflecting import MAX_RESULT_CHARS, trace, two_sentences
from mempi.errors import MempiError, UnavailableError
from mempi.llm.connection import EndpointError
from mempi.llm.replies import read_reply
from mempi.memory.base import Tally
from mempi.memory.search import words
from mempi.types import Episode, LanguageModel, Messages, Reply
from mempi.utils.secrets import hide_secrets, secrets_in
from mempi.utils.templates import fill

REFLECTION_TEMPLATE = """You tried this task and may have failed: {task}

{trace}

What went wrong, and what will you do differently next time? Reply in at most two sentences."""

MIN_WORDS_TO_LOOP = 8
MAX_TRACE_CHARS = 9000


def needed(llm: LanguageModel | None) -> LanguageModel:
    """Returns `llm`, or raises `UnavailableError` if there is none."""
    if llm is None:
        raise UnavailableError(
            "it needs a language model, and the agent has none to lend; give llm=local or llm=openai"
        )
    return llm


def ask(llm: LanguageModel, conversations: Sequence[Messages], max_tokens: int, **more: Any) -> list[Reply]:
    """A reply to each conversation; `more` goes to `llm.complete`. An endpoint's failure becomes a `MempiError`."""
    try:
        replies = llm.complete(conversations, max_tokens=max_tokens, **more) if conversations else []
    except EndpointError as error:
        raise MempiError(f"a memory's endpoint failed; the same command goes on from what is saved. {error}") from error
    return list(map(read_reply, replies))


def usable(text: str, prompt: str = "") -> bool:
    """Whether a model's output has words, is valid text, is not repetitive, and is not just a piece of its prompt."""
    said = words(text)
    looping = len(said) >= MIN_WORDS_TO_LOOP and len(set(said)) < len(said) / 3
    copied = f" {' '.join(said)} " in f" {' '.join(words(prompt))} "
    return bool(said) and "\ufffd" not in text and not looping and not copied


def write_hints(
    llm: LanguageModel, prompts: Sequence[str], max_tokens: int, tally: Tally, whole: bool = False
) -> list[str | None]:
    """A hint for each prompt, or None where the reply is unusable. Each reply is counted in `tally`.

    With `whole`, a hint may be longer than two sentences, and may copy from its prompt. A reply that was cut off
    keeps its complete sentences; if it has none, it ends in an ellipsis.
    """
    hints = []
    replies = ask(llm, [[{"role": "user", "content": prompt}] for prompt in prompts], max_tokens)
    for prompt, reply in zip(prompts, replies, strict=True):
        text = (complete_sentences(reply.text) or f"{reply.text} ...") if reply.cut else reply.text
        hint = " ".join(text.split()) if whole else two_sentences(text)
        tally.add_reply(reply, fine := usable(hint, "" if whole else prompt))
        hints.append(hide_secrets(hint, secrets_in(prompt)) if fine else None)
    return hints


def reflect(
    llm: LanguageModel, episodes: Sequence[Episode], template: str | None, max_tokens: int, tally: Tally
) -> list[str | None]:
    """The model's reflection on what went wrong in each episode, or None where it is unusable."""
    prompts = [fill(template or REFLECTION_TEMPLATE, task=each.task.goal, trace=told(each)) for each in episodes]
    return write_hints(llm, prompts, max_tokens, tally)


def told(episode: Episode) -> str:
    """An episode as text for a prompt, with long steps clipped. The outcome is left out if the agent cannot know it."""
    parts = 2 * len(episode.steps) + 1  # the start, and each action and result
    whole = trace(episode, range(1, len(episode.steps) + 1), max(MAX_TRACE_CHARS // parts, MAX_RESULT_CHARS))
    unknown = episode.looks_solved is None and not episode.feedback
    return whole.rpartition("\n")[0] if unknown else whole  # its last line states the outcome
