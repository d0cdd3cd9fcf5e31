import logging

import pytest

from mempi import RolloutResult, Task
from mempi_train import train

TASKS = [Task(f"t{number}", f"Open door {number}.") for number in range(10)]
HELD_OUT = {split: [Task(split, f"Open the {split} door.")] for split in ("validation", "test")}


def collection_log(caplog, solved_at):
    """`solved_at` has the try at which the agent solves each of the first tasks. It never solves the others."""
    tries = dict.fromkeys((task.id for task in TASKS), 0)
    needed = {f"t{number}": each for number, each in enumerate(solved_at)}

    def run(task, hint):
        tries[task.id] += 1
        messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": "I turn the key."}]
        return RolloutResult(float(tries[task.id] == needed.get(task.id)), messages=messages)

    with caplog.at_level(logging.INFO):
        options = ["guide=tiny", "collect.tries=4", "stop_after=bank"]
        train(run, {"train": TASKS, **HELD_OUT}, output_dir="out", overrides=options)
    return caplog.text


def test_a_collection_that_stops_while_it_still_solves_tasks_says_so(caplog):
    said = collection_log(caplog, [1, 1, 2, 3, 4])
    assert "5 of 10 training tasks are unsolved, and the later half of the tries still solved 2 in 13 episodes" in said


@pytest.mark.parametrize("solved_at", [[1, 1, 2], [1] * 9 + [4]], ids=["none solved late", "none left"])
def test_no_more_tries_are_advised_where_they_would_find_nothing(caplog, solved_at):
    said = collection_log(caplog, solved_at)
    assert "tasks solved" in said and "collect.tries" not in said
