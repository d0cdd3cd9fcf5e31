"""A feedback store's folder: who can read it, which guides it keeps, and what it never loses."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import config, shake, tiny_guide

from mempi import MempiError
from mempi.feedback import ledger
from mempi.feedback.effect import effect
from mempi.feedback.ledger import Conversation, Ledger
from mempi.feedback.records import Record
from mempi.feedback.store import FeedbackStore
from mempi.feedback.versions import Versions, version_of
from mempi_train.commands.feedback import run_feedback
from mempi_train.commands.serve import open_desk

STORE = Path("store")
SAMPLES = Path(__file__).parents[1] / "stored"
RECORD = Record("a", 0.0, "key", "v", "my secret task", "seen", b"png", "usual", "a hint", 0.9, 0.8, 0.9, 0.1)


@pytest.fixture
def guides():
    """The versions of three guides, by their folders' names."""
    versions = {}
    for number, name in enumerate(("right", "updated", "wrong"), 1):
        shake(tiny_guide(), number / 10).save_pretrained(name)
        versions[name] = version_of(Path(name))
    return versions


def server(checkpoint, store=STORE):
    return open_desk(config(f"checkpoint={checkpoint}", f"feedback.store={store}", name="serve"))


def feedback(*options):
    run_feedback(config(f"store={STORE}", *options, name="feedback"))


def open_to_others(*paths):
    return [path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("has_another_use", [False, True])
def test_a_folder_that_exists_is_made_private(has_another_use, guides, usual_umask):
    STORE.mkdir()
    if has_another_use:
        (STORE / "notes.txt").touch()
    with server("right") as (desk, _):
        desk.recorder.store.add([RECORD])
        private = [STORE / name for name in ("feedback.db", "feedback.db-wal", "feedback.db-shm", "guides")]
        assert not open_to_others(*private)
    assert open_to_others(STORE, *STORE.glob("notes.txt")) == (["store", "notes.txt"] if has_another_use else [])


@pytest.mark.parametrize("create", [False, True])
def test_an_open_store_is_made_private_with_its_side_files(create, usual_umask):
    shutil.copytree(SAMPLES / "feedback-1", STORE, copy_function=shutil.copyfile)
    (STORE / "guides").mkdir()
    with closing(sqlite3.connect(STORE / "feedback.db")) as older_server:
        older_server.execute("SELECT * FROM records").fetchall()
        assert "feedback.db-wal" in open_to_others(*STORE.iterdir())
        FeedbackStore(STORE, create).close()
        assert open_to_others(STORE, *STORE.iterdir()) == ["versions.json"]


@pytest.mark.parametrize("store", ["right", "right/feedback"])
def test_a_store_in_the_guide_s_folder_is_not_copied_with_the_guide(store, guides):
    with server("right", store) as (desk, _):
        assert desk.version == guides["right"]
    assert list(Path("right").rglob("feedback.db")) == [Path(store, "feedback.db")]


@pytest.mark.parametrize("sample", ["feedback-1", "feedback-2"])
def test_a_server_goes_on_with_a_stored_sample(sample, guides):
    shutil.copytree(SAMPLES / sample, STORE)
    with server("right") as (desk, _):
        store = desk.recorder.store
        assert store.scored(9) == [replace(RECORD, score=1.0)]
        store.keep_conversation(conversation := Conversation("new", "given", "a", "a hint"))
        assert store.conversations(key="new") == [conversation]
    assert Versions(STORE, "v").lineage == ["v"]


def test_a_second_server_with_another_guide_leaves_the_first_one_s(guides):
    with server("right") as (_, first_follower), server("wrong") as (_, second_follower):
        first, second = (follower.args[1] for follower in (first_follower, second_follower))
        assert (first.current, second.current) == (guides["right"], guides["wrong"])
        first.promote(Path("updated"), guides["right"])
        assert (first.current, second.current) == (guides["updated"], guides["wrong"])
        with pytest.raises(MempiError, match=r"2 guides are being served .* checkpoint="):
            feedback("action=rollback")
        feedback("action=report")
        feedback("action=rollback", "checkpoint=right")
        assert (first.current, second.current) == (guides["right"], guides["wrong"])
        with pytest.raises(MempiError, match="has not been served"):
            feedback("action=rollback", "checkpoint=updated")


def test_a_start_with_a_wrong_checkpoint_loses_no_version(guides):
    with server("right"):
        Versions(STORE).promote(Path("updated"), guides["right"])
    with server("wrong") as (desk, _):
        assert desk.version == guides["wrong"]
    with server("right") as (desk, _):
        assert desk.version == guides["updated"]
        with server("wrong"):
            pass
        feedback("action=rollback")  # of the guide that is being served
        assert Versions(STORE).lineage == [guides["right"]]


def test_a_start_with_a_lower_limit_does_not_empty_the_store():
    records = [replace(RECORD, id=str(number), observation="x" * 10_000) for number in range(401)]
    with closing(FeedbackStore(STORE, create=True)) as store:
        store.add(records[:-1])
    with closing(FeedbackStore(STORE, create=True, max_bytes=2**20)) as store:
        store.add(records[-1:])
        assert 380 < len(store.outcomes()) <= 400


def test_a_deletion_that_leaves_the_text_says_so():
    with closing(FeedbackStore(STORE, create=True)) as store, closing(sqlite3.connect(STORE / "feedback.db")) as reader:
        store._db.execute("PRAGMA busy_timeout = 0")
        store.add([RECORD])
        reader.execute("BEGIN").execute("SELECT * FROM records").fetchall()
        with pytest.raises(MempiError, match="the text is still there"):
            store.delete(RECORD.id)
        reader.rollback()
        with pytest.raises(MempiError, match="no guidance has this id"):
            store.delete(RECORD.id)
        assert not any(b"secret" in path.read_bytes() for path in STORE.glob("feedback.db*"))


def test_the_ledger_forgets_the_conversations_that_were_active_first(monkeypatch):
    monkeypatch.setattr(ledger, "REMEMBERED", 2)
    monkeypatch.setattr(ledger, "PRUNE_EVERY", 1)
    conversations = Ledger.in_memory()
    for key in "abac":
        conversations.keep(Conversation(key, "failed", client="one"))
    assert [conversation.key for conversation in conversations.matching(client="one")] == ["c", "a"]


def test_no_effect_is_claimed_when_one_arm_is_scored_more_often(capsys):
    """Both arms succeed half of the time, but with a hint most failures send no score."""
    scores = {"usual": [1.0] * 200 + [0.0] * 20 + [None] * 180, "held-out": [1.0, 0.0] * 50}
    outcomes = [("v", 0.2, arm, score) for arm in scores for score in scores[arm]]
    assert effect(outcomes)["effect"] is None
    with closing(FeedbackStore(STORE, create=True)) as store:
        store.add([replace(RECORD, id=str(row), arm=arm, score=score) for row, (*_, arm, score) in enumerate(outcomes)])
    feedback()
    assert "one arm is scored much more often" in capsys.readouterr().out
