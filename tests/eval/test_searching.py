"""A list of values for an option of the user's own memory is searched on the validation split."""

from pathlib import Path

import pytest
from conftest import variant
from helpers import DOORS, evaluated

from mempi import BaseMemory, Guidance, MempiError


class Plain:
    def __init__(self, word="a", doors: str = "all", skipped: list[str] = ()):
        self.word, self.doors, self.skipped = word, doors, skipped

    def advise(self, contexts):
        assert list(self.skipped) in ([], ["p", "q"])
        return [Guidance(self.word if self.doors in ("all", each.task.id.split()[1]) else None) for each in contexts]


class Fitted(Plain, BaseMemory):
    needs_bank = False

    def fit(self, bank, play):
        self.learned = self.word

    def advise(self, contexts):
        assert self.learned == self.word
        return super().advise(contexts)

    def save(self, folder):
        folder.mkdir(parents=True)
        (folder / "word").write_text(self.learned)

    def load(self, folder):
        self.learned = (folder / "word").read_text()


def row_of(kind, *options):
    return evaluated(*DOORS, "memories=[a]", f"+memory.a._target_=helpers.{kind}", *options)["results"][0]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    for kind in (Plain, Fitted):
        monkeypatch.setattr(f"helpers.{kind.__name__}", kind, raising=False)


@pytest.mark.parametrize("kind", [variant("Plain"), "Fitted"])
def test_the_best_values_are_chosen_paid_for_and_stored(kind):
    options = "+memory.a.word=[y,x,z]", "+memory.a.doors=[all,locked,open]", "+memory.a.skipped=[p,q]"
    row = row_of(kind, *options)
    assert (row["settings"], row["success"]) == ({"word": "x", "doors": "locked"}, 1)
    assert [each["success"] for each in row["search"]] == [0, 0.5, 0, 1, 0] and row[
        "total_fit_episodes"
    ] == 8  # two of the ten repeat
    Path("out").rename("first")
    loaded = row_of(kind, *options, "compare.fitted=first")
    assert (loaded["settings"], loaded["success"]) == (row["settings"], 1) and "fit_episodes" not in loaded


def test_a_value_of_the_wrong_type_is_named():
    with pytest.raises(MempiError, match=r"memory\.a\.doors must be str, not 3"):
        row_of("Plain", "+memory.a.doors=[all,3]")
