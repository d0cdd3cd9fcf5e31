"""A valid log whose parts are wrapped, written as JSON text or renamed gives the same episodes, or a refusal."""

import json
import random
import re
from copy import deepcopy

import pytest
from logged import assistant, call, played, read, result, user

from mempi import MempiError

LOGS_PER_SEED = 150
NEW_NAMES = ("zork", "data", "body", "payload", "item")
# A text that lies under a name which says nothing cannot be told from a remark, and neither can a number.
RENAMED = ("messages", "role", "content", "tool_calls", "function", "name", "arguments", "input", "type", "text")


def openai_chat(request, tool):
    return [user(request), call(tool, peg=3), result("tight"), assistant("Done.")]


def anthropic_chat(request, tool):
    return [
        user([{"type": "text", "text": request}]),
        assistant([{"type": "tool_use", "id": "c1", "name": tool, "input": {"peg": 3}}]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": "tight"}]),
        assistant([{"type": "text", "text": "Done."}]),
    ]


def responses_chat(request, tool):
    return [
        user(request),
        {"type": "function_call", "call_id": "c1", "name": tool, "arguments": '{"peg": 3}'},
        {"type": "function_call_output", "call_id": "c1", "output": "tight"},
        {"type": "message", **assistant([{"type": "output_text", "text": "Done."}])},
    ]


def places(value, path=()):
    """The path of every value in a record, but for those within a call's arguments, which are the tool's own."""
    if isinstance(value, dict | list) and path[-1:] != ("input",):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def mutate(records, rng, is_only_change):
    """Makes one change at the same place of every record, as another tool would, and says which.

    A part that loses its type and is also packed is just JSON, which a reply may be. So a type changes only alone.
    """
    *path, key = rng.choice(list(places(records)))[1:] or [None]
    change = rng.choice(["wrap", "stringify", "rename", "retype"])
    name = rng.choice(NEW_NAMES)
    if key == "type" and not is_only_change:
        return None
    for number, record in enumerate(records):
        holder, field = (records, number) if key is None else (record, key)
        for step in path:
            holder = holder[step]
        value = holder[field]
        is_structure = isinstance(value, dict | list) and field != "input"
        if change == "wrap" and is_structure:
            holder[field] = {name: value}
        elif change == "stringify" and isinstance(value, dict | list):
            holder[field] = json.dumps(value)
        elif change == "rename" and field in RENAMED and name not in holder:
            holder[name] = holder.pop(field)
        elif change == "retype" and field in ("type", "role"):
            holder[field] = "zork"
    return change, *path, key, name


def episodes(records):
    experience = read(*map(json.dumps, records))
    return played(experience), [(episode.outcome, episode.outcome_source) for episode in experience.episodes]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("chat", [openai_chat, anthropic_chat, responses_chat])
def test_a_changed_log_is_read_the_same_or_refused_with_its_place(chat, seed):
    valid = [
        {"messages": chat("Tune the harp.", "tune"), "reward": 1},
        {"messages": chat("Oil the flute.", "oil"), "reward": 0},
    ]
    expected = episodes(valid)
    rng = random.Random(seed)
    misread = []
    same_count = 0
    for _ in range(LOGS_PER_SEED):
        records = deepcopy(valid)
        count = rng.randint(1, 3)
        changes = [mutate(records, rng, count == 1) for _ in range(count)]
        try:
            actual = episodes(records)
        except MempiError as refusal:
            assert re.match(r"log\.jsonl, line \d", str(refusal)), changes
            continue
        same_count += actual == expected
        if actual != expected:
            misread.append((changes, actual))
    assert not misread
    assert same_count > LOGS_PER_SEED / 2
