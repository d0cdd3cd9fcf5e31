"""Small logs for the tests of the readers."""

import json
from pathlib import Path

from mempi.bank.bank import build_bank
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.formats.logs.log_fields import FieldMapping
from mempi.formats.logs.logs import read_logs


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(name, call_id="c1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def result(text, call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def chat(request="Tune the harp.", tool="tune"):
    return [user(request), call(tool), result("in tune"), assistant("Done.")]


HARP = ("Tune the harp.", [("tune({})", "in tune"), ("Done.", "")])


def read(*records, read_as=None, **fields):
    """Writes the records a line each, and reads them. A string is written as it is."""
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    Path("log.jsonl").write_text("\n".join(lines))
    return read_logs(Path("log.jsonl"), mapping=FieldMapping(own=fields, read_as=read_as))


def played(experience):
    """Each episode's task, with its actions and their results."""
    return [
        (episode.task.goal, [(step.action, step.result) for step in episode.steps]) for episode in experience.episodes
    ]


def hints(experience):
    return [entry.hint for entry in build_bank(experience.episodes, QuotingHinter())]
