"""How faults reach the table."""

from pathlib import Path

import pytest

from mempi import MempiError, Task
from mempi.episodes.budget import EpisodeBudget
from mempi.episodes.keys import World
from mempi.episodes.table import EpisodeTable
from mempi.memory.none import NoMemory
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.scheduler import Scheduler
from mempi.types import Guidance
from mempi.utils.spending import SpendingMeter
from mempi_eval.comparison import compare
from mempi_eval.memories import MemorySet

TASKS = {"test": [Task(str(number), f"task {number}") for number in range(100)]}


class Talkative:
    def advise(self, contexts):
        return [Guidance("a hint") for _ in contexts]


def compared(run):
    scheduler = Scheduler(FunctionRollout(run, tasks=TASKS, concurrency=0))
    table = EpisodeTable(Path("out/episodes"))
    scheduler.ledger.keep_in(table, World(), EpisodeBudget(SpendingMeter(), table))
    memories = MemorySet({"none": NoMemory(), "distilled": Talkative()})
    return compare(scheduler, memories, "test", list, "tiny", Path("out"))


def test_a_hint_that_crashes_more_tasks_than_it_rescues_does_not_win():
    def run(task, hint):
        number = int(task.id)
        if hint and number < 15:
            raise RuntimeError("ran out of turns")
        return number < (60 if hint else 50)

    results = compared(run)
    _, hinted = results["results"]
    assert (hinted["tasks"], hinted["faults"], hinted["hint_faults"]) == (100, 0, 15)
    assert hinted["versus"]["difference"] == pytest.approx(-0.05)
    assert any(sentence.startswith("Stage 1 was not shown to beat no memory") for sentence in results["verdict"])
    assert any(note.endswith("15 for distilled.") for note in results["notes"])


def test_the_cap_on_faults_holds_for_each_row_and_the_same_call_plays_only_what_was_lost():
    calls = []

    def run(task, hint):
        calls.append(task.id)
        if Path("down").exists() and hint and int(task.id) < 30:
            raise ConnectionError("down")
        return True

    Path("down").touch()
    with pytest.raises(MempiError, match=r"too many faults: distilled lost 30 of its 100 tasks.*down"):
        compared(run)
    assert not Path("out/results.json").exists()
    Path("down").unlink()
    calls.clear()
    assert [row["tasks"] for row in compared(run)["results"]] == [100, 100]
    assert len(calls) == 30
