"""Which logged episodes count as successes, and which result of a command counts."""

import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
from helpers import config

from mempi import MempiError, Request
from mempi.rollout.own_loop.command import CommandRollout
from mempi_train.stages.import_logs import logged_experience

CHAT = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Gone."}]


def successes(records, *options):
    Path("log.jsonl").write_text("\n".join(json.dumps({"messages": CHAT, **record}) for record in records))
    return [episode.success for episode in logged_experience(config("logs=log.jsonl", *options)).episodes]


@pytest.mark.parametrize(
    ("records", "sign"),
    [
        ([{"score": 1}, {"score": 5}], "line 2: the score is 5"),
        ([{"score": "12"}], "line 1: the score is 12"),
        ([{"score": 1, "max_score": 5}], "line 1: max_score is 5"),
        ([{"result": {"score": 1, "out_of": 5}}], "line 1: out_of is 5"),
        ([{"score": 1}, {"score": 80, "success": True}], "line 2: the score is 80"),
        ([{"passed": 1}, {"passed": 7}], "line 2: the score is 7"),
    ],
)
def test_a_scale_that_does_not_end_at_1_stops_the_run(records, sign):
    with pytest.raises(MempiError, match=f"{sign}, so the scale .* collect.success_reward"):
        successes(records)


@pytest.mark.parametrize(
    ("records", "options", "expected"),
    [
        ([{"score": 1}, {"score": 5}], ["collect.success_reward=4"], [False, True]),
        ([{"score": 0}, {"score": 5}], ["collect.success_reward=1"], [False, True]),
        ([{"score": 12, "success": False}, {"score": 90, "success": True}], [], [False, True]),
        ([{"score": 0.5, "max_score": 1}, {"score": 1}], [], [False, True]),
        ([{"passed": 1, "failed": 9}, {"passed": 10, "failed": 0}], [], [False, True]),
        ([{"passed": "1", "failed": "9"}, {"passed": 0, "failed": 0}], [], [False, False]),
        ([{"result": {"passed": 1, "total": 3}}, {"result": {"passed": 3, "total": 3}}], [], [False, True]),
        ([{"passed": 0}, {"passed": 1}, {"passed": False}, {"passed": True}], [], [False, True, False, True]),
        ([{"success": True}, {}, {"reward": None}], [], [True, False]),
        ([{"success": True}, {"reward": None}], ["collect.unlabelled=failure"], [True, False]),
        ([{"success": False}, {}], ["collect.unlabelled=success"], [False, True]),
        ([{}, {}], [], [True, True]),
        ([{"label": "billing"}, {"label": "travel"}], [], [True, True]),
        ([{"rating": 1}, {"rating": 5}], ["collect.unlabelled=success"], [True, True]),
        ([{}, {}], ["collect.unlabelled=failure"], [False, False]),
    ],
)
def test_the_successes_of_a_log(records, options, expected):
    assert successes(records, *options) == expected


@pytest.mark.parametrize("ratings", [[1, 5], [False], ["failed"]])
def test_failures_under_an_unknown_name_are_not_taught_as_successes(ratings):
    with pytest.raises(MempiError, match=r"review\.rating may hold one"):
        successes([{"review": {"rating": rating}} for rating in ratings])


def play(program, *words):
    with closing(
        CommandRollout([sys.executable, "-c", program, *words], tasks=[{"id": "a", "goal": "Go."}])
    ) as rollout:
        ((_, episode),) = rollout.play([Request("a")])
    return episode


@pytest.mark.parametrize("output", ['{"score":0}\n1', '{\n "score": 0\n}\ndone\ntrue'])
def test_a_command_that_prints_a_result_and_then_another_number_stops_the_run(output):
    with pytest.raises(MempiError, match=r"a result with the score 0 and then .* unclear which counts"):
        play(f"print({output!r})")


@pytest.mark.parametrize("output", ['{"step": 3}\n1', '0\n{"score": 1}', '{"score": 1}\n1'])
def test_a_command_may_log_before_its_result(output):
    assert play(f"print({output!r})").success


@pytest.mark.parametrize("ending", ["sys.exit", "print"])
def test_a_command_that_repeats_its_key_does_not_put_it_in_the_fault(ending):
    episode = play(f"import sys; {ending}('refused ' + sys.argv[2])", "--api-key", "bluehorse")
    assert episode.fault and "refused [hidden]" in episode.feedback
