"""Keeps keys and passwords out of what hints are written from, and out of the bank."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from mempi.types import Context, Entry, Episode
from mempi.utils.secrets import hide_secrets, hide_secrets_in, secrets_in


def episodes_without_secrets(episodes: Sequence[Episode], named_elsewhere: Collection[str] = ()) -> list[Episode]:
    """The episodes with their secrets hidden, also where one stands bare after the system prompt has named it."""
    secrets_by_episode = [secrets_in(_texts(episode)) for episode in episodes]
    shared = {*named_elsewhere, *_secret_anywhere(secrets_by_episode)}
    return [
        _hidden(episode, secrets | shared) if secrets or shared else episode
        for episode, secrets in zip(episodes, secrets_by_episode, strict=True)
    ]


def shared_secrets(episodes: Iterable[Episode]) -> set[str]:
    """Those that these episodes name, and that are to be hidden in other episodes too."""
    return _secret_anywhere(secrets_in(_texts(episode)) for episode in episodes)


def episode_without_secrets(episode: Episode) -> Episode:
    """The same, of one episode."""
    return episodes_without_secrets([episode])[0]


def entry_without_secrets(entry: Entry) -> Entry:
    """The entry with the secrets hidden in its task, its observation and its hint."""
    known = secrets_in(entry.task) | secrets_in(entry.observation)
    task, observation, hint = (hide_secrets(text, known) for text in (entry.task, entry.observation, entry.hint))
    return replace(entry, task=task, observation=observation, hint=hint)


def start_without_secrets(start: Context) -> Context:
    """How a task starts, with the secrets hidden in its goal and its observation."""
    task = start.task
    known = secrets_in([task.goal, task.observation, start.observation])
    task = replace(task, goal=hide_secrets(task.goal, known), observation=hide_secrets(task.observation, known))
    return replace(start, task=task, observation=hide_secrets(start.observation, known))


def _secret_anywhere(secrets_by_episode: Iterable[set[str]]) -> set[str]:
    """A password that is a plain word may be only a word in another episode."""
    return {secret for secrets in secrets_by_episode for secret in secrets if not secret.isalpha()}


def _texts(episode: Episode) -> dict[str, object]:
    return {
        "start": [episode.task.goal, episode.task.observation, episode.observation],
        "steps": [{"action": step.action, "result": step.result} for step in episode.steps],
        "messages": episode.messages,
        "feedback": episode.feedback,
        "answer": episode.answer,
    }


def _hidden(episode: Episode, known: Collection[str]) -> Episode:
    def hide(text: str) -> str:
        return hide_secrets(text, known)

    return replace(
        episode,
        task=replace(episode.task, goal=hide(episode.task.goal), observation=hide(episode.task.observation)),
        observation=hide(episode.observation),
        steps=tuple(replace(step, action=hide(step.action), result=hide(step.result)) for step in episode.steps),
        messages=hide_secrets_in(episode.messages, known),
        feedback=episode.feedback and hide(episode.feedback),
        answer=episode.answer and hide(episode.answer),
    )
