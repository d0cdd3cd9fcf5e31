"""What a dry run shows of the logs, and logs that are given from Python."""

from pathlib import Path

import pytest

from mempi import MempiError
from mempi.bank.bank import load_bank
from mempi_train import train

OPTIONS = ["experiment=smoke", "stop_after=bank"]


def records(tool="tune"):
    for number, instrument in enumerate(["harp", "lute", "viol", "oboe"]):
        tool_call = {"id": "c", "function": {"name": tool, "arguments": "{}"}}
        messages = [
            {"role": "user", "content": f"Tune the {instrument}."},
            {"role": "assistant", "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "c", "content": "Authorization: Bearer q7Zr2LmX9vTb4KpW8sNd"},
            {"role": "stagehand", "content": "Lights."},
        ]
        yield {"messages": messages, "reward": int(number < 3)}


def test_a_dry_run_shows_three_episodes_as_they_were_read(capsys):
    train(logs=records(), overrides=[*OPTIONS, "dry_run=true", "+collect.read_as.stagehand=ignore"])
    lines = [line.strip() for line in capsys.readouterr().out.partition("logs: ")[2].splitlines()]
    assert lines[0].startswith("episodes: 4, tasks: 4, successes: 3, failures: 1")
    step = "1. tune({}) -> Authorization: Bearer [hidden]"
    assert lines[1:13] == [
        *("task: Tune the harp.", step, "outcome: success, score 1", "hint: Call tune."),
        *("task: Tune the oboe.", step, "outcome: failure, score 0", "hint: none"),
        *("task: Tune the lute.", step, "outcome: success, score 1", "hint: Call tune."),
    ]
    assert "viol" not in "".join(lines)


def test_records_from_python_make_a_bank_and_others_do_not_pass_for_them():
    options = [*OPTIONS, "+collect.read_as.stagehand=ignore"]
    for _ in range(2):
        train(logs=records(), overrides=options, output_dir="run")
    assert [entry.hint for entry in load_bank(Path("run/bank.jsonl"))] == ["Call tune."] * 3
    with pytest.raises(MempiError, match="changed since the run"):
        train(logs=records("pluck"), overrides=options, output_dir="run")
    with pytest.raises(MempiError, match="logs must be a path or an iterable of records, not a dict"):
        train(logs=next(records()), overrides=options)
