"""Makes one conversation of the records that a gateway or a tracer writes for each of its requests.

Each request repeats the conversation so far, so the longest has it all.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from mempi.formats.logs.left_out import WAY_OUT, MisreadingError
from mempi.formats.logs.log_episodes import Conversation, actions_of
from mempi.formats.messages import Message

TRY_NAMES = ("trial", "epoch", "attempt", "seed", "rollout_id")  # records that differ in one are separate tries


def without_earlier_requests(conversations: Sequence[Conversation]) -> list[Conversation]:
    """The conversations that no other continues, in their order."""
    marks = {conversation: _marks(conversation) for conversation in conversations}
    waiting = defaultdict[int, list[Conversation]](list)  # by the mark of what a continuation must start with
    continued: set[Conversation] = set()
    for later in sorted(conversations, key=lambda conversation: len(conversation.messages)):
        for mark in marks[later]:
            if waiting.get(mark) and (earlier := _continued_by(later, waiting[mark], marks)):
                waiting[mark] = [conversation for conversation in waiting[mark] if conversation not in earlier]
                continued.update(earlier)
        if marks[later] and later.record.is_request:
            waiting[marks[later][max(later.prompt_length, 1) - 1]].append(later)
        elif marks[later]:
            waiting[marks[later][-1]].append(later)
    return _one_for_each_id([conversation for conversation in conversations if conversation not in continued])


def _marks(conversation: Conversation) -> list[int]:
    """A hash of the conversation up to each message. A system prompt may change from one request to the next."""

    def extended(mark: int, message: Message) -> int:
        if message.role == "system":
            return mark
        calls = tuple((call.name, call.id or "".join(call.arguments.split())) for call in message.calls)
        text = "" if calls else message.text
        return hash((mark, message.role, text, calls, message.results, message.images))

    start = hash((str(conversation.record.task_id), conversation.stated_task))
    return list(accumulate(conversation.messages, extended, initial=start))[1:]


def _continued_by(
    later: Conversation, candidates: Sequence[Conversation], marks: dict[Conversation, list[int]]
) -> list[Conversation]:
    """The earlier states of `later`, among the conversations that begin as it does."""
    if not later.record.is_request and len(candidates[0].messages) == len(later.messages):
        return []
    prefixes = set(marks[later][:-1]) - {marks[later][-1]}
    earlier_states = []
    has_finished_one = False
    for earlier in candidates:
        if not _is_same_try(earlier, later):
            continue
        is_prefix = marks[earlier][-1] in prefixes
        agrees = earlier.outcome is None or earlier.outcome.is_from_ending or earlier.outcome == later.outcome
        if _share_an_id(earlier, later):
            is_earlier_state = is_prefix or (agrees and earlier.record.is_request and _loses_no_call(earlier, later))
        elif earlier.record.is_request and _is_unfinished(earlier):
            is_earlier_state = is_prefix or (agrees and len(later.messages) > len(earlier.messages))
        else:
            # Of several that are alike, the others may have ended there.
            is_earlier_state = is_prefix and agrees and not has_finished_one
            has_finished_one |= is_earlier_state
        if is_earlier_state:
            earlier_states.append(earlier)
    return earlier_states


def _is_same_try(earlier: Conversation, later: Conversation) -> bool:
    first, second = earlier.record, later.record
    if not first.is_request and first.conversation != second.conversation:
        return False
    is_same_task = (first.task_id, earlier.stated_task) == (second.task_id, later.stated_task)
    return is_same_task and all(first.whole.get(name) == second.whole.get(name) for name in TRY_NAMES)


def _share_an_id(earlier: Conversation, later: Conversation) -> bool:
    return earlier.record.conversation not in (None, "") and earlier.record.conversation == later.record.conversation


def _loses_no_call(earlier: Conversation, later: Conversation) -> bool:
    """Whether `later` is a retry of the same request, or calls every tool that `earlier` does."""

    def tools_of(conversation: Conversation) -> set[str]:
        return {call.name for message in conversation.messages for call in message.calls}

    return earlier.prompt_length == later.prompt_length or tools_of(earlier) <= tools_of(later)


def _is_unfinished(conversation: Conversation) -> bool:
    last = conversation.messages[-1]
    return last.role != "assistant" or bool(last.calls)


def _one_for_each_id(conversations: Sequence[Conversation]) -> list[Conversation]:
    """An agent that rewrites its history leaves requests that share an id and a task, and continue no other."""
    groups = defaultdict[tuple[str, str], list[Conversation]](list)
    for conversation in conversations:
        record = conversation.record
        if record.is_request and record.conversation not in (None, ""):
            groups[str(record.conversation), conversation.request].append(conversation)
    contained: set[Conversation] = set()
    for group in groups.values():
        longest = max(reversed(group), key=lambda conversation: len(actions_of(conversation.messages)))
        for other in group:
            if other is longest or not _is_same_try(other, longest) or other.outcome not in (None, longest.outcome):
                continue
            if not actions_of(other.messages) <= actions_of(longest.messages):
                raise MisreadingError(
                    f"{other.record.where} and {longest.record.where} are requests of one conversation, and neither "
                    "holds all of it, so it would be counted twice. If each is an episode, name a field in which they "
                    f"differ as collect.fields.conversation, such as id. {WAY_OUT}"
                )
            contained.add(other)
    return [conversation for conversation in conversations if conversation not in contained]
