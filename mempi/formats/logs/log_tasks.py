"""Decides what each logged conversation's task is, and stops where different ones would collapse into one."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from mempi.formats.logs.left_out import MisreadingError

if TYPE_CHECKING:
    from mempi.formats.logs.log_episodes import Conversation

MAX_WORDINGS = 16  # a simulated user words each try anew, and few logs have more tries at a task
MAX_LABEL_WORDS = 3
MIN_CONTINUATIONS = 3
_LABEL = re.compile(r"[\w/:.-]*\w", re.ASCII)


def is_label(task: Any) -> bool:
    """Whether a `task` field is a name, such as "default" or "gsm8k", and so says nothing of what to do."""
    return isinstance(task, str) and bool(_LABEL.fullmatch(task.strip()))


def labels_among(conversations: Sequence["Conversation"]) -> set[str]:
    """The stated tasks that only name a set of tasks, so that each user's request is the task instead."""
    labels = set()
    for task, group in _by_stated_task(conversations).items():
        requests = {conversation.request for conversation in group} - {""}
        task_ids = {str(conversation.record.task_id) for conversation in group}
        is_phrase = len(task.split()) <= MAX_LABEL_WORDS and task[-1].isalnum() and task.isascii()
        if is_label(task) or (len(requests) > 1 and (is_phrase or len(task_ids) > 1) and not _is_quoted(task, group)):
            labels.add(task)
    return labels


def require_distinct_tasks(
    conversations: Sequence["Conversation"], labels: Collection[str], given: Collection[str]
) -> None:
    """Raises if many different conversations would be one task. `given` has the fields that the user has named."""
    if "task_id" in given:
        return
    by_id = defaultdict[str, list["Conversation"]](list)
    unnamed = []
    for conversation in conversations:
        if conversation.record.task_id not in (None, ""):
            by_id[f"{conversation.record.task_id!r:.40} in {conversation.file}"].append(conversation)
        elif not conversation.stated_task or conversation.stated_task in labels:
            unnamed.append(conversation)
    for group in by_id.values():
        _require_few_wordings(group, "task_id", group[0].record.task_id)
    for task, group in _by_stated_task(conversations).items():
        if task not in labels and "task" not in given:
            _require_few_wordings([member for member in group if member.record.task_id in (None, "")], "task", task)
    if "task" not in given:
        _require_no_shared_opening(unnamed)


def _by_stated_task(conversations: Sequence["Conversation"]) -> dict[str, list["Conversation"]]:
    groups = defaultdict[str, list["Conversation"]](list)
    for conversation in conversations:
        if conversation.stated_task:
            groups[conversation.stated_task].append(conversation)
    return groups


def _is_quoted(task: str, group: Sequence["Conversation"]) -> bool:
    return all(task in conversation.request for conversation in group)


def _require_few_wordings(group: Sequence["Conversation"], field: str, value: object) -> None:
    count = len({conversation.request for conversation in group})
    if count > MAX_WORDINGS:
        raise MisreadingError(
            f"{group[0].record.where}: {count} different requests have the {field} {value!r:.60}, and would be one "
            f"task. If each request is a task, set collect.fields.{field}=none. If they are tries at one, set "
            f"collect.fields.{field}={field}"
        )


def _require_no_shared_opening(conversations: Sequence["Conversation"]) -> None:
    """Demonstrations are the same in most of a log, and the real input is the first turn that differs."""
    requests = Counter(conversation.request for conversation in conversations)
    if not requests:
        return
    request, count = requests.most_common(1)[0]
    if not request or 2 * count < len(conversations):
        return
    group = [conversation for conversation in conversations if conversation.request == request]
    _require_no_task_in_instructions(group)
    turns = [[message for message in member.messages if message.role != "system"] for member in group]
    for messages in zip(*turns, strict=False):
        variants = {(message.role, message.text, tuple(call.name for call in message.calls)) for message in messages}
        if len(variants) == 1:
            continue
        is_users = all(message.role == "user" for message in messages)
        if is_users and len(variants) >= MIN_CONTINUATIONS and messages[0] is not group[0].dialogue.request:
            record = group[0].record
            raise MisreadingError(
                f"{record.where}: {count} conversations begin alike, and would be one task, but the user goes on to "
                f"say different things in message {messages[0].index + 1}. If that is the real request, set "
                f"\"collect.fields.messages='{record.messages_path}[{messages[0].index}:]'\". If they are tries at one "
                "task, set collect.fields.task_id=task_id"
            )
        return


def _require_no_task_in_instructions(group: Sequence["Conversation"]) -> None:
    """The conversations have one request, so if their system prompts differ, those may state the tasks."""
    count = len({conversation.dialogue.instructions for conversation in group})
    if count >= MIN_CONTINUATIONS:
        record = group[0].record
        raise MisreadingError(
            f"{record.where}: {len(group)} conversations have one request, and would be one task, but they have "
            f"{count} system prompts. If those state the tasks, set "
            f"\"collect.fields.task='{record.messages_path}[0].content'\". If they are tries at one task, set "
            "collect.fields.task_id=task_id"
        )
