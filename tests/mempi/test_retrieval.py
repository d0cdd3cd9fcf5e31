import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mempi import Context, Episode, Task
from mempi.memory.retrieval import Retrieval
from mempi.memory.store import _best_first
from mempi.types import Entry

BANK = [
    Entry("Boil an egg.", "", "Use the pot."),
    Entry("Boil an egg.", "", "Wait six minutes."),
    Entry("Fry an egg.", "", "Use the pan."),
    Entry("Repair the bicycle.", "", "Take a spanner."),
]


def ask(memory, goal):
    return memory.advise([Context(Task("t", goal), "")])[0].text


def fitted(**options):
    memory = Retrieval(**options)
    memory.fit(BANK, play=None)
    return memory


def test_bm25_gives_one_hint_from_each_of_the_nearest_tasks():
    assert ask(fitted(k=1), "FRY two") == "Use the pan."
    assert ask(fitted(k=2), "boil egg") == "Use the pot. Use the pan."
    assert ask(fitted(k=9), "?").count(".") == 3


@pytest.mark.usefixtures("embedding_extra")
def test_embeddings_match_meaning_without_shared_words():
    assert ask(fitted(method="embedding"), "Fix my bike") == "Take a spanner."


def test_k_is_chosen_on_validation():
    def play(memory, split):
        assert split == "validation"
        return [Episode(Task("t", ""), "", (), "success" if ask(memory, "egg").count(".") == 2 else "failure")]

    memory = Retrieval(k=[1, 2, 3])
    memory.fit(BANK, play)
    assert memory.settings == {"method": "bm25", "k": 2, "validation_success": {1: 0, 2: 1, 3: 0}}


@given(st.lists(st.integers(0, 9), min_size=1, max_size=200))
def test_the_lazy_order_is_that_of_a_stable_sort(scores):
    assert list(_best_first(np.array(scores))) == sorted(range(len(scores)), key=lambda place: -scores[place])
