"""Reads messages as an episode: the shared instructions, the request, and the steps that the agent took."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from mempi.formats.messages.failures import shows_failure
from mempi.formats.messages.injected import RESET_COMMANDS, is_slash_command
from mempi.formats.messages.message import Message, ToolResult
from mempi.formats.messages.react import actions_in, fenced_commands, observation_in, without_thinking
from mempi.formats.messages.text_calls import call_text
from mempi.types import Step

_GREETING = re.compile(r"(hi|hello|hey|good (morning|afternoon|evening))( there)?\W*", re.I)
_ACKNOWLEDGEMENT = re.compile(r"(ok|okay|understood|got it|sure)\W*(I(['\u2019]ll| will) follow .{0,100})?", re.I)
_INSTRUCTIONS = re.compile(r"\A(?i:you (are|will|work|have|can)|interact with)\b|\bAction\b")
# How a few-shot prompt marks each input: DSPy's field markers, or a label. "Observation:" marks a game's turns instead.
_INPUT_MARK = re.compile(
    r"^\[\[ ## \w+ ## \]\]$|\A(?:#+ )?(?:Q|Question|Input|Problem|Query|Text|Sentence|Review|Tweet|Passage):", re.M
)


@dataclass(frozen=True)
class Dialogue:
    """A conversation, as a hinter needs it."""

    instructions: str  # the system prompt, and any instructions that were given in a user's turn
    request: Message | None  # the user's message that states the task
    steps: tuple[Step, ...]
    user_turns: Mapping[int, Sequence[str]]  # what the user said after the request, by the number of steps before it
    talk: frozenset[str]  # the actions of the steps that are mere replies, with no call or command
    unmatched: tuple[int, ...]  # the indexes of the messages that answer a call which was never made


@dataclass
class _Move:
    """A step whose result is still being read."""

    action: str
    call_id: str | None = None  # None: it is no tool call
    is_react: bool = False
    lines: list[str] = field(default_factory=list)
    error: bool = False

    @property
    def is_talk(self) -> bool:
        return self.call_id is None and not self.is_react


def find_request(messages: Sequence[Message]) -> Message | None:
    """The user's message that states the task.

    That is the first one, unless it is a bare greeting, a command to the agent's program, a demonstration, or
    instructions to which the assistant only says "OK".
    """
    asked = [place for place, message in enumerate(messages) if message.role == "user" and message.text]
    for place in asked[:-1]:
        if not _comes_before_request(messages[place], messages[place + 1 : place + 3]):
            return messages[place]
    return messages[asked[-1]] if asked else None


def split_at_resets(messages: Sequence[Message]) -> list[list[Message]]:
    """The conversations of a session in which the user cleared the context. Each has the system prompt."""
    system = list(takewhile(lambda message: message.role == "system", messages))
    conversations: list[list[Message]] = [[]]
    for message in messages[len(system) :]:
        if message.role == "user" and message.text in RESET_COMMANDS:
            conversations.append([])
        else:
            conversations[-1].append(message)
    answered = [turns for turns in conversations if any(turn.role == "assistant" for turn in turns)]
    return [[*system, *turns] for turns in answered or conversations[-1:]]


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
    instructions += [turn.text for turn in messages[:start] if turn.role == "user" and _INSTRUCTIONS.search(turn.text)]

    moves: list[_Move] = []
    user_turns = defaultdict[int, list[str]](list)
    unmatched = []
    has_tools = any(message.calls for message in messages)
    for place, message in enumerate(messages[start:], start):
        if message.role == "assistant":
            following = messages[place + 1] if place + 1 < len(messages) else None
            moves += _moves(message, following, has_tools)
        elif message.role == "tool":
            if any(result.call_id and result.text for result in message.results) and (
                not moves or _lost_call(moves, message)
            ):
                unmatched.append(message.index)
            for result in message.results if moves else ():
                _add_result(moves, result)
        elif message.role == "user" and message.text and message is not request:
            if moves and moves[-1].is_react:
                # The environment speaks in the user's turn. Its answer to a mere thought is no result.
                moves[-1].lines = moves[-1].lines or [observation_in(message.text)]
                continue
            user_turns[len(moves)].append(message.text)
            if moves:
                moves[-1].lines.append(message.text)
    talk = frozenset(move.action for move in moves if move.is_talk)
    steps = tuple(map(_step, moves))
    return Dialogue("\n".join(dict.fromkeys(instructions)), request, steps, dict(user_turns), talk, tuple(unmatched))


def _comes_before_request(message: Message, following: Sequence[Message]) -> bool:
    reply = following[0]
    is_answered = reply.role == "assistant" and bool(reply.text or reply.calls)
    is_for_program = is_slash_command(message.text) and not is_answered
    is_greeting = bool(_GREETING.fullmatch(message.text))
    return is_greeting or is_for_program or _is_preamble(message, reply) or _is_demonstration(message, following)


def _is_preamble(message: Message, reply: Message) -> bool:
    acknowledged = reply.role == "assistant" and not reply.calls and _ACKNOWLEDGEMENT.fullmatch(reply.text)
    return bool(acknowledged and _INSTRUCTIONS.search(message.text))


def _is_demonstration(message: Message, following: Sequence[Message]) -> bool:
    """Whether it is answered at once, and followed by another input with the same mark."""
    if [turn.role for turn in following] != ["assistant", "user"] or following[0].calls:
        return False
    mark = _INPUT_MARK.search(message.text)
    return mark is not None and mark[0] in _INPUT_MARK.findall(following[1].text)


def _moves(message: Message, following: Message | None, has_tools: bool) -> list[_Move]:
    if message.calls:
        return [_Move(call_text(call), call.id) for call in message.calls]
    reply = without_thinking(message.text)
    actions = actions_in(reply)
    if actions is None and not has_tools:  # an agent with tools shows code only to its user
        actions = fenced_commands(reply, is_answered=following is not None and following.role != "assistant")
    if actions is None:
        return [_Move(reply)] if reply else []
    if following and following.calls:
        return []  # the framework repeats the written action as a call
    return [_Move(action, is_react=True) for action in actions]


def _lost_call(moves: Sequence[_Move], message: Message) -> bool:
    """Whether the message has a result that follows mere talk, or a call that has its result already."""
    if moves[-1].is_react or (moves[-1].call_id is not None and not moves[-1].lines):
        return False
    call_ids = {move.call_id for move in moves}
    return "" not in call_ids and any(result.call_id not in call_ids for result in message.results)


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
    return Step(move.action, result, error=move.error or shows_failure(result))
