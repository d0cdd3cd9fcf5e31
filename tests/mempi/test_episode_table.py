import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mempi import Context, Episode, MempiError, Request, Step, Task, read_episodes
from mempi.episodes.budget import EpisodeBudget
from mempi.episodes.records import TRAINING, Batch, Proposal, TaskProposals, Work
from mempi.episodes.table import EpisodeTable
from mempi.utils.spending import SpendingMeter

STORED = Path(__file__).parents[1] / "stored"
WORK = Work(TRAINING, 1)


def episode(key, outcome="success", text="opened"):
    return Episode(Task("t", "Open it"), "", (Step("open", text, tokens=3),), outcome, 1.0, "knock", key=key)


def batch(*keys):
    context = Context(Task("t", "Open it"), "A door", history=(Step("look", "A door"),), screenshot=b"png")
    proposals = [Proposal("knock", key, "guide", (1, 2), (-0.1, -0.25), is_sampled=True) for key in keys]
    return Batch(WORK, tuple(TaskProposals("t", (proposal,), context, 0.4) for proposal in proposals), 0, 0.5)


def add(table, *episodes):
    for played in episodes:
        table.add_episode(played, Request("t", "knock"), WORK, "world")


def test_each_writer_has_its_files_and_sees_the_others_once_it_catches_up():
    first, second = EpisodeTable(Path("run/episodes"), 0), EpisodeTable(Path("run/episodes"), 1)
    first.add_batch(batch("a", "b"))
    add(first, episode("b", "fault"), episode("b"))
    add(second, episode("a", text="ünï\n "))
    assert not second.has("b") and second.guide_batch(WORK) is None
    second.catch_up([first.writer, second.writer])
    assert second.guide_batch(WORK) == batch("a", "b") and second.episode("b") == episode("b")
    assert (second.size, second.tries("b"), second.played([TRAINING]).tokens) == (3, 2, 9)
    rows = read_episodes("run")
    assert [(row.key, row.outcome) for row in rows] == [("a", "success"), ("b", "fault"), ("b", "success")]
    assert rows[0].episode == episode("a", text="ünï\n ") and (rows[0].hint, rows[0].purpose) == ("knock", TRAINING)


@given(st.floats(0, 1))
def test_a_file_that_is_cut_off_anywhere_gives_whole_batches_and_whole_episodes(share):
    with TemporaryDirectory() as folder:
        table = EpisodeTable(Path(folder))
        table.add_batch(batch("a", "b", "c"))
        add(table, episode("a"), episode("b"))
        (path,) = Path(folder).glob("*.jsonl")
        kept = path.read_bytes()[: int(share * path.stat().st_size)]
        path.write_bytes(kept)

        resumed = EpisodeTable(Path(folder))
        lines = kept.count(b"\n")
        assert resumed.guide_batch(WORK) == (batch("a", "b", "c") if lines >= 3 else None)
        assert [resumed.episode(key) for key in "ab"] == [
            episode("a") if lines >= 4 else None,
            episode("b") if lines == 5 else None,
        ]
        add(resumed, episode("c"))
        assert EpisodeTable(Path(folder)).episode("c") == episode("c")


def test_a_newer_table_a_lost_trace_and_a_folder_without_a_run_are_named():
    table = EpisodeTable(Path("run/episodes"))
    add(table, episode("a"))
    next(Path("run/episodes").glob("*.traces")).unlink()
    with pytest.raises(MempiError, match=r"traces is missing or damaged"):
        table.episode("a")
    Path("run/episodes/00009-rank0.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(MempiError, match="a newer mempi"):
        read_episodes("run")
    with pytest.raises(MempiError, match="holds no run"):
        read_episodes(".")


@given(st.integers(1, 50), st.integers(0, 20), st.lists(st.integers(0, 30), max_size=8))
def test_a_budget_gives_all_that_it_has_beside_what_is_kept_back_and_no_more(cap, kept_back, requests):
    budget = EpisodeBudget(SpendingMeter(max_episodes=cap), EpisodeTable(Path("empty")))
    budget.kept_back = kept_back
    assert sum(map(budget.take, requests)) == budget.charged == min(sum(requests), max(cap - kept_back, 0))


@pytest.mark.parametrize("name", ["run-2", "run-3", "run-4"])
def test_an_earlier_releases_run_is_read_without_being_changed(name):
    shutil.copytree(STORED / name, "old")
    files = sorted(Path("old").rglob("*"))
    compared = [row for row in read_episodes("old") if row.purpose == "comparison"]
    assert len(compared) == len(Path("old/episodes.jsonl").read_text().splitlines())
    assert all(row.episode.steps for row in compared) and sorted(Path("old").rglob("*")) == files
