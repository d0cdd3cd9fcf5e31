"""mempi's files are told from the user's in one folder."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import tiny_guide

from mempi import Guide, MempiError
from mempi.memory.baseline_base import Baseline
from mempi.utils.own_files import RECORD, OwnFiles, files_under

STORED = Path(__file__).parents[1] / "stored"
FOLDER = Path("saved")


def save(*names):
    with OwnFiles(FOLDER).replacing("marker") as draft:
        for name in ("marker", *names):
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text("ours")


def test_a_replacement_removes_our_old_files_and_none_of_the_users():
    save("old/weights", "lessons/old.md")
    (FOLDER / "lessons/mine.md").write_text("mine")
    (FOLDER / "empty").mkdir()
    save("new")
    assert set(files_under(FOLDER)) == {"marker", "new", "lessons/mine.md", "empty"}


def test_a_clash_changes_nothing():
    save("old")
    (FOLDER / "new").write_text("mine")
    with pytest.raises(MempiError, match="holds new,"):
        save("new")
    assert (FOLDER / "new").read_text() == "mine" and set(files_under(FOLDER)) == {"marker", "old", "new"}


def test_a_list_cannot_name_a_file_outside_its_folder():
    save()
    Path("outside").write_text("mine")
    (FOLDER / "notes").write_text("mine")
    (FOLDER / RECORD).write_text(json.dumps({"format": 1, "files": {"marker": None, "../outside": None}}))
    save()
    assert Path("outside").exists()


def test_an_interrupted_save_leaves_no_mixture_and_can_be_repeated(monkeypatch):
    guide = tiny_guide()
    guide.save_pretrained(FOLDER)
    (FOLDER / "Dockerfile").write_text("mine")
    real_move = shutil.move

    def move(source, target):
        if source.name == "tokenizer.json":
            raise KeyboardInterrupt
        real_move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move)
        guide.save_pretrained(FOLDER)
    with pytest.raises(MempiError, match="not a guide folder"):
        Guide.from_pretrained(FOLDER)
    guide.save_pretrained(FOLDER)
    assert Guide.from_pretrained(FOLDER) and (FOLDER / "Dockerfile").exists()


def test_a_memory_is_saved_beside_the_users_files():
    FOLDER.mkdir()
    (FOLDER / "notes.txt").write_text("mine")
    Baseline().save(FOLDER)
    Baseline().save(FOLDER)
    assert set(files_under(FOLDER)) == {"memory.json", "notes.txt"}


@pytest.mark.parametrize("stored", sorted(STORED.glob("run-2/memories/*")), ids=lambda path: path.name)
def test_a_memory_of_an_earlier_release_is_replaced_whole(stored):
    shutil.copytree(stored, FOLDER)
    (FOLDER / "notes.txt").write_text("mine")
    Baseline().save(FOLDER)
    assert set(files_under(FOLDER)) == {"memory.json", "notes.txt"}
