"""A validation or test task reaches the bank neither as a twin, nor through logs that word it otherwise."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from mempi import MempiError
from mempi.bank.leaks import load_checked_bank, without_held_out
from mempi.formats.logs.logs import read_logs
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.own_loop.task_list import TaskList
from mempi.rollout.scheduler import Scheduler


def test_twins_of_held_out_tasks_are_left_out_and_counted(caplog):
    def task(task_id, goal, **more):
        return {"id": task_id, "goal": goal, **more}

    client = object()
    suite = TaskList(
        {
            "train": [
                task("twin", "Add  them.", data={"numbers": np.arange(3), "client": client}),
                task("other data", "Add them.", data={"numbers": np.arange(4), "client": client}),
                task("other object", "Play.", data=object()),
                task("other observation", "Wait.", observation="It rains."),
                task("twin of validation", "Wait."),
                task("once", "Go."),
                task("twice", "Go."),
            ],
            "validation": [task("wait", "Wait."), task("twin of test", "Stop.")],
            "test": [
                task("add", "Add them.", data={"numbers": np.arange(3), "client": client}),
                task("play", "Play.", data=object()),
                task("stop", "Stop."),
            ],
        }
    )
    assert suite.task_ids("train") == ["other data", "other object", "other observation", "once", "twice"]
    assert (suite.task_ids("validation"), suite.task_ids("test")) == (["wait"], ["add", "play", "stop"])
    assert suite.note.startswith("3 training or validation tasks are left out") and suite.note in caplog.text


@pytest.fixture
def scheduler():
    goals = {
        "train": {1: "Refund order 12 in full", 2: "Wash it, then put the cup away", 5: "Pay."},
        "validation": {6: "Wait."},
        "test": {3: "Pay.", 4: "put the cup away", 7: "Refund order 1"},
    }
    tasks = {split: [{"id": number, "goal": goal} for number, goal in goals[split].items()] for split in goals}
    with closing(Scheduler(FunctionRollout(lambda task, hint: 1.0, tasks=tasks))) as scheduler:
        yield scheduler


@pytest.mark.parametrize(
    ("task_id", "prompt", "is_held_out"),
    [
        (3, "Customer says: Pay.", True),
        (3.0, "Customer says: Pay.", True),
        (7, "You are an agent.\n\nTask: Refund order 1\nBe brief.", True),
        (5, "Customer says: Pay.", True),  # a twin
        (None, "Task: put the cup away. Be brief.", True),
        (1, "Task: put the cup away", True),  # the logs have numbers of their own
        (3, "Book a flight.", False),
        (7, "Task: Refund order 12 in full", False),
        (2, "Task: Wash it, then put the cup away", False),
        (None, "Task: Wash it, then put the cup away", False),
    ],
)
def test_logs_are_matched_to_held_out_tasks_within_a_longer_prompt(task_id, prompt, is_held_out, scheduler):
    records = [
        {
            "task_id": logged_id,
            "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Done."}],
        }
        for logged_id, text in [("other", "Sing."), (task_id, prompt)]
    ]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, records)))
    kept = without_held_out(read_logs(Path("log.jsonl")), scheduler).episodes
    assert [episode.task.goal for episode in kept] == (["Sing."] if is_held_out else ["Sing.", prompt])


@pytest.mark.parametrize("row", ["log-3,Customer says: Pay.", "1,Pay."])
def test_a_bank_with_a_test_task_under_another_id_is_refused(row, scheduler):
    Path("hints.csv").write_text(f"task_id,task,hint\n{row},Use the card.\n")
    with pytest.raises(MempiError, match="holds hints for test tasks, such as 3"):
        load_checked_bank(Path("hints.csv"), scheduler)
