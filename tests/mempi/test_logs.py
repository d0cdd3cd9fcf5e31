import json
from pathlib import Path

import pytest
from helpers import config, read_jsonl
from hypothesis import given
from hypothesis import strategies as st

from mempi import MempiError, Step
from mempi.bank.bank import build_bank, load_bank
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.formats.logs.logs import read_logs
from mempi.formats.logs.transcripts import read_transcripts
from mempi_envs.text.errands import Errands
from mempi_train.launching import run_training

CALLS = [{"id": name, "function": {"name": name, "arguments": '{"n": 1}'}} for name in ("find", "book")]
CHAT = [
    {"role": "system", "content": "Rules."},
    {"role": "user", "content": [{"type": "text", "text": "Book it."}]},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "book", "content": "Booked."},
    {"role": "tool", "tool_call_id": "find", "content": "Error: none"},
    {"role": "assistant", "content": "Done."},
]


def read(text, name="log.jsonl", **options):
    Path(name).write_bytes(text.encode())
    return read_logs(Path(name), **options)


@pytest.mark.parametrize(
    ("file", "episodes", "successes", "steps", "hints"),
    [
        ("tau_bench/gpt-4o-airline.json", 12, 3, 148, 0),
        ("tau_bench/gpt-4o-airline.messages.jsonl", 12, 3, 148, 0),
        ("react_alfworld/alfworld_3prompts.json", 36, 36, 396, 0),
        ("reflexion/alfworld_failed_with_reflection.txt", 2, 0, 25, 2),
        ("reflexion/hotpotqa_react_trial1.txt", 15, 5, 64, 0),
        ("reflexion/env_results_trial_2.json", 0, 0, 0, 9),
        ("agentlab/hint_db.csv", 0, 0, 0, 22),
    ],
)
def test_real_logs(data, file, episodes, successes, steps, hints):
    path = data / "trajectories" / file
    found = read_logs(path)
    assert (len(found.episodes), sum(e.success for e in found.episodes)) == (episodes, successes)
    assert (sum(len(e.steps) for e in found.episodes), len(found.hints)) == (steps, hints)
    assert "Correct answer" not in repr(found) and "think:" not in repr(found)
    assert all(e.observation.startswith("You are in") for e in found.episodes if "alfworld" in file)
    if path.suffix != ".csv":
        assert read("\ufeff" + path.read_text().replace("\n", "\r\n\r\n"), path.name.upper()) == found
    if path.suffix == ".txt":
        assert read(path.read_text().replace("Your task", "\x1b[1mYour\xa0task"), "pasted.txt") == found


def test_a_chat_becomes_steps_and_its_calls_a_hint():
    (episode,) = read(json.dumps({"Messages": CHAT, "Reward": "1"})).episodes
    assert (episode.task.goal, episode.success) == ("Book it.", True)
    assert episode.steps == (
        Step('find({"n": 1})', "Error: none", error=True),
        Step('book({"n": 1})', "Booked."),
        Step("Done.", "", 1),
    )
    assert [entry.hint for entry in build_bank([episode], QuotingHinter())] == ["Call book."]
    assert [entry.hint for entry in build_bank([episode], QuotingHinter(verbatim=True))] == ['book({"n": 1})']


def test_an_action_with_its_input_on_the_next_line():
    (episode,) = read(
        "Question: Who?\nAction: Search\nAction Input: Ada\nObservation: A ticket.\nStatus: open", "a.txt"
    ).episodes
    assert episode.steps == (Step("Search(Ada)", "A ticket.\nStatus: open", 1),)


def test_outcomes():
    def success(record, **options):
        return read(json.dumps(record), **options).episodes[0].success

    assert success(CHAT) and not success(CHAT, unlabelled="failure")
    assert success({"messages": CHAT, "reward": 0.6}, success_reward=0.5) and not success(
        {"messages": CHAT, "reward": 0.6}
    )
    assert not success({"messages": CHAT, "success": "False"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no episodes"),
        ('\n{"messages": [{"content": "a"}]}', "line 2: .*'role' is missing"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "no user message"),
        (json.dumps({"messages": CHAT, "reward": "high"}), "line 1: .*'high'"),
        (json.dumps({"messages": CHAT, "reward": float("nan")}), "line 1: its grader gave no verdict"),
        ('{"other": 1}', "no messages, hint or ReAct text"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_log_is_named(text, message):
    with pytest.raises(MempiError, match=message):
        read(text)


WORDS = st.text("abc .", min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(WORDS, WORDS, st.lists(st.tuples(WORDS, WORDS), min_size=1))), st.sampled_from(["\n", "\n\n"])
)
def test_transcripts_read_back(episodes, gap):
    lines = []
    for start, goal, moves in episodes:
        lines += [
            start,
            f"Your task is to: {goal}",
            "> think: hm",
            "OK.",
            *(x for a, seen in moves for x in (f"> {a}", seen)),
        ]
    found = [
        (each.start, each.goal, [(a, *seen) for a, seen in each.moves]) for each in read_transcripts(gap.join(lines))
    ]
    assert found == episodes


def test_a_folder_of_logs_becomes_a_bank(data):
    run_training(config("experiment=smoke", f"logs={data / 'trajectories'}", "stop_after=bank", "output_dir=run"))
    assert {entry.hinter for entry in load_bank(Path("run/bank.jsonl"))} == {"", "log", "QuotingHinter"}
    assert not Path("run/distilled").exists()


def test_training_from_logs_and_refusing_those_of_test_tasks():
    suite = Errands()
    for split in ("train", "test"):
        goal = suite.errands[sorted(suite.task_ids(split))[0]].goal
        Path(f"{split}.txt").write_text(f"Task: {goal}\nAction 1: go up\nObservation 1: Found.\nSTATUS: OK\n")
    run_training(config("experiment=smoke", "logs=train.txt", "output_dir=run", "memories=[retrieval]"))
    assert {row["hint"] for row in read_jsonl("run/episodes.jsonl")} == {"go up"}
    with pytest.raises(MempiError, match="hints for test tasks"):
        run_training(config("experiment=smoke", "logs=test.txt", "max_tasks.test=null"))


@pytest.mark.parametrize(("stated", "success"), [(True, True), ("Passes", True), ("failed", False), (1, False)])
def test_a_stated_outcome_does_not_depend_on_the_reward_that_counts_as_success(stated, success):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Gone."}]
    Path("log.jsonl").write_text(json.dumps({"messages": messages, "success": stated}))
    assert read_logs(Path("log.jsonl"), success_reward=10).episodes[0].success == success
