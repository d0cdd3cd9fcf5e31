"""Reads messages as an episode: the shared instructions, the request, and the steps that the agent took."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from mempi.conversations.message import Message, ToolResult
from mempi.conversations.react import actions_in, call_text, observation_in, without_thinking
from mempi.types import Step

_GREETING = re.compile(r"(hi|hello|hey|good (morning|afternoon|evening))( there)?\W*", re.I)
_ACKNOWLEDGEMENT = re.compile(r"(ok|okay|understood|got it|sure)\W*(I(['\u2019]ll| will) follow .{0,100})?", re.I)
_INSTRUCTIONS = re.compile(r"\A(?i:you (are|will|work|have|can)|interact with)\b|\bAction\b")


@dataclass(frozen=True)
class Dialogue:
    """A conversation, as a hinter needs it."""

    instructions: str  # the system prompt, and any instructions that were given in a user's turn
    request: Message | None  # the user's message that states the task
    steps: tuple[Step, ...]
    user_turns: Mapping[int, Sequence[str]]  # what the user said after the request, by the number of steps before it


@dataclass
class _Move:
    """A step whose result is still being read."""

    action: str
    call_id: str | None = None  # None: it is no tool call
    is_react: bool = False
    lines: list[str] = field(default_factory=list)
    error: bool = False


def find_request(messages: Sequence[Message]) -> Message | None:
    """The user's message that states the task.

    That is the first one, unless it is a bare greeting, or instructions to which the assistant only says "OK".
    """
    asked = [place for place, message in enumerate(messages) if message.role == "user" and message.text]
    for place in asked[:-1]:
        if not _GREETING.fullmatch(messages[place].text) and not _is_preamble(messages[place], messages[place + 1]):
            return messages[place]
    return messages[asked[-1]] if asked else None


def read_dialogue(messages: Sequence[Message], goal: str = "") -> Dialogue:
    """Each tool call is a step, and so is each ReAct action and each other reply.

    What comes before the request is no step. If the system prompt holds the `goal` and the agent speaks first, there
    is no request.
    """
    opening = list(takewhile(lambda message: message.role == "system", messages))
    starts_unasked = any(message.role == "assistant" for message in messages[len(opening) : len(opening) + 1])
    goal_is_given = bool(goal) and starts_unasked and any(goal in message.text for message in opening)
    request = None if goal_is_given else find_request(messages)
    start = 0 if request is None else messages.index(request)
    instructions = [message.text for message in messages if message.role == "system"]
    instructions += [each.text for each in messages[:start] if each.role == "user" and _INSTRUCTIONS.search(each.text)]

    moves: list[_Move] = []
    user_turns = defaultdict[int, list[str]](list)
    for message in messages[start:]:
        if message.role == "assistant":
            moves += _moves(message)
        elif message.role == "tool" and moves:
            for result in message.results:
                _add_result(moves, result)
        elif message.role == "user" and message.text and message is not request:
            if moves and moves[-1].is_react:
                # The environment speaks in the user's turn. Its answer to a mere thought is no result.
                moves[-1].lines = moves[-1].lines or [observation_in(message.text)]
                continue
            user_turns[len(moves)].append(message.text)
            if moves:
                moves[-1].lines.append(message.text)
    return Dialogue("\n".join(dict.fromkeys(instructions)), request, tuple(map(_step, moves)), dict(user_turns))


def _is_preamble(message: Message, reply: Message) -> bool:
    acknowledged = reply.role == "assistant" and not reply.calls and _ACKNOWLEDGEMENT.fullmatch(reply.text)
    return bool(acknowledged and _INSTRUCTIONS.search(message.text))


def _moves(message: Message) -> list[_Move]:
    if message.calls:
        return [_Move(call_text(call), call.id) for call in message.calls]
    reply = without_thinking(message.text)
    actions = actions_in(reply)
    if actions is None:
        return [_Move(reply)] if reply else []
    return [_Move(action, is_react=True) for action in actions]


def _add_result(moves: Sequence[_Move], result: ToolResult) -> None:
    """Some providers use one id for many calls, or none, so a call that is still open comes first."""
    latest = list(takewhile(lambda move: move.call_id is not None, reversed(moves)))[::-1]
    open_calls = [move for move in latest if not move.lines]
    named = [move for move in [*open_calls, *reversed(moves)] if result.call_id and move.call_id == result.call_id]
    move = (named or open_calls or moves[-1:])[0]
    move.lines.append(observation_in(result.text) if move.is_react else result.text)
    move.error |= result.error


def _step(move: _Move) -> Step:
    result = "\n".join(move.lines)
    return Step(move.action, result, error=move.error or result.startswith("Error"))
