"""No secret gets into a user's own memory, a user's own rollout's faults, or the update from feedback."""

from dataclasses import replace

import pytest
from helpers import tiny_guide

from mempi import BaseMemory, Context, Episode, Guidance, MempiError, Request, RolloutResult, Task
from mempi.feedback import lessons
from mempi.feedback.options import UpdateConfig
from mempi.feedback.records import Record
from mempi.feedback.update import update_guide
from mempi.learner.evidence import Evidence, Situation
from mempi.learner.groups import Valuer
from mempi.rollout.base import Rollout
from mempi.rollout.memory_calls import advise_what_fits
from mempi.rollout.retrying import Retrier
from mempi_eval import evaluate

COMMAND = "PGPASSWORD=swordfish psql"
HIDDEN = "PGPASSWORD=[hidden] psql"
TASK = Task("a", "Count the orders.")


class Notes(BaseMemory):
    needs_bank = False
    notes = []  # noqa: RUF012

    def advise(self, contexts):
        return [Guidance(COMMAND, 0.7) for _ in contexts]

    def observe(self, episode):
        self.notes.append(episode.steps[0].action)


def test_a_memorys_hint_loses_its_secret():
    assert advise_what_fits(Notes(), [Context(TASK, "")])[0] == [Guidance(HIDDEN, 0.7)]


def test_an_online_memory_observes_no_secret():
    def agent(task, hint):
        messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": COMMAND}]
        return RolloutResult(1.0, messages=messages)

    evaluate(agent, {"test": [TASK]}, memories={"notes": Notes()}, overrides=["compare.online=[notes]"])
    assert Notes.notes == [HIDDEN]


def test_a_fault_of_any_rollout_loses_its_secret(caplog):
    class Leaky(Rollout):
        def play(self, requests):
            yield 0, Episode(TASK, "", (), "fault", feedback=COMMAND)

    (fault,) = Retrier(retries=0).play(Leaky(), [Request("a")], "episodes")
    assert fault.feedback == HIDDEN and "swordfish" not in caplog.text


def test_the_update_learns_from_no_hint_that_holds_a_secret():
    record = Record("a", 0.0, None, "v", COMMAND, "", None, "usual", "Use psql.", 0.9, 0.8, 0.9, 0.1, 1.0)
    with pytest.raises(MempiError, match=r"^1 records have a score"):
        update_guide(tiny_guide(), [record, replace(record, id="b", hint="Type swordfish.")], UpdateConfig())


def test_the_update_teaches_no_guess_that_holds_a_secret(monkeypatch):
    monkeypatch.setattr(lessons, "likeliest_hints", lambda guide, inputs: [["Type swordfish.", "Use psql."]])
    evidence = Evidence()
    evidence.add_played(Situation("a", COMMAND, ""), "Give up.", 0.0)
    taught = {
        hint
        for seed in range(8)
        for each in lessons.live_lessons(None, Valuer(evidence), seed)
        for hint in each.targets
    }
    assert "Use psql." in taught and "Type swordfish." not in taught
