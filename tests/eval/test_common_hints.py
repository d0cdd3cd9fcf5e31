"""The guide's commonest hints, and the mark on a tool that the agent lacks."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mempi.episodes.records import COLLECTION, FITTING, SEARCH, TRAINING, VALIDATION, Work
from mempi.episodes.row_files import RowFiles
from mempi.episodes.table import EpisodeTable
from mempi.rollout.attempts import Trial
from mempi.runtime.run_folder import EPISODE_TABLE
from mempi.types import Episode, Request, Step, Task
from mempi_eval.common_hints import BARE_TRACES, TRACES_FOR_A_HINT, common_hints
from mempi_eval.report.page import page
from mempi_eval.tool_names import KnownWords, tools_named_in

STORED = Path(__file__).parents[1] / "stored"


def episode(task_id, hint, outcome="success", action='refund({"order_id": 7})', result="done"):
    return Episode(Task(task_id, "goal"), "", (Step(action, result, hint=hint),), outcome, hint=hint)


def run_with(*batches):
    """A training run whose table has these episodes, each batch for one purpose."""
    Path("run").mkdir()
    shutil.copy(STORED / "run-4/config.yaml", "run")
    table = EpisodeTable(Path("run", EPISODE_TABLE))
    for purpose, episodes in batches:
        for played in episodes:
            keyed = replace(played, key=str(table.size))
            table.add_episode(keyed, Request(played.task.id, played.hint), Work(purpose), "world")
    return Path("run")


def test_a_hint_is_set_against_no_hint_on_its_own_tasks():
    hinted = [*[episode("a", "common")] * 3, episode("b", "common", "failure"), episode("b", "common", "fault")]
    bare = [episode("a", None, "failure"), episode("easy", None)]
    run = run_with(
        (COLLECTION, [episode("a", None), episode("b", None, "failure")]),
        (TRAINING, [*hinted, *bare]),
        (VALIDATION, [episode("never bare", "rare")]),
        (SEARCH, [episode("a", "searched")]),
        (FITTING, [episode("a", "a baseline's")] * 9),
    )
    common, rare = common_hints({}, run)
    figures = [common[key] for key in ("hint", "uses", "tasks", "success", "success_without", "difference")]
    assert figures == ["common", 4, 2, 0.5, 0.0, 0.5]
    assert rare["hint"] == "rare" and "difference" not in rare


def test_a_large_table_has_few_of_its_traces_read(monkeypatch):
    run = run_with((TRAINING, [episode(str(task), hint) for task in range(1000) for hint in (None, "Call refund.")]))
    reads = []
    trace = RowFiles.trace
    monkeypatch.setattr(RowFiles, "trace", lambda *arguments: reads.append(1) or trace(*arguments))
    assert common_hints({}, run)[0]["uses"] == 1000
    assert len(reads) <= BARE_TRACES + TRACES_FOR_A_HINT


def test_lost_traces_cost_only_the_hints(caplog):
    run = run_with((TRAINING, [episode("a", "hint")]))
    next(run.rglob("*.traces")).unlink()
    assert common_hints({}, run) == [] and "leaves out the guide's commonest hints" in caplog.text


def test_the_page_marks_an_unknown_tool_and_keeps_the_hint_as_text():
    hint = "<img src=x> Use send_gift, then refund(order_id=7)."
    obeyed = episode("a", hint, "failure", "send_gift({})", "Unknown tool: send_gift")
    (row,) = common_hints({"none": [Trial((episode("a", None),))], "mempi": [Trial((obeyed,))]}, None)
    assert (row["unknown_tools"], row["difference"]) == (["send_gift"], -1)
    memory = {"memory": "mempi", "success": 0.0, "hint_tokens": 1}
    html = page({"env": "shop", "split": "test", "results": [memory], "notes": [], "hints": [row]}, {}, [])
    assert 'warning">send_gift<' in html and "&lt;img src=x&gt;" in html and "<img" not in html


@pytest.mark.parametrize(
    ("hint", "names"),
    [
        ('Call find_user, then cancel(reason="no_longer_needed"), then refund.', ["find_user", "cancel", "refund"]),
        ("Use the search tool, or call `lookup`.", ["search", "lookup"]),
        ("Call the customer, then apologise politely. Pick the right tool for the file(s).", []),
        ("Open my_notes.txt with dry_run=true.", []),
    ],
)
def test_which_words_name_tools(hint, names):
    assert tools_named_in(hint) == names


def test_a_tool_that_the_agent_calls_only_when_told_is_known():
    hint = "Call send_gift."
    known = KnownWords([episode("a", None)])
    assert known.unknown_tools(hint) == ["send_gift"] and not known.unknown_tools("Pass the order_id to refund().")
    known.add(episode("a", hint, action="send_gift({})", result="Error: order not found"))
    assert not known.unknown_tools(hint)


def test_an_agent_without_tools_gets_no_marks():
    assert not KnownWords([episode("a", None, action="go north")]).unknown_tools("Name it snake_case.")
