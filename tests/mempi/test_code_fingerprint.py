"""What a function holds is part of its fingerprint, but for secrets and for what playing changes."""

import sqlite3
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from mempi import MempiError
from mempi.utils.code_fingerprint import fingerprint_of
from mempi.utils.held_data import playing
from mempi.utils.imports import locate
from mempi_eval import evaluate
from mempi_train import train

TASKS = {"train": ["a"], "validation": ["b"], "test": ["c"]}
QUICK = ["guide=tiny", "distill.enabled=false", "algo.steps=0", "memories=[none]"]


@dataclass
class Settings:
    model: str


class Keeper:
    def __init__(self, settings):
        self._settings = settings


class Forgetter:
    def __init__(self, settings):
        self.model = settings["model"]


def closing_over(settings):
    return lambda task, hint: float("strong" in str(settings))


def with_default(settings):
    return lambda task, hint, settings=settings: 0.0


def taking(task, hint, settings):
    return 0.0


@pytest.mark.parametrize(
    "make_agent",
    [
        lambda model: closing_over({"model": model}),
        lambda model: closing_over([{"role": "system", "content": model}]),
        lambda model: closing_over(({model},)),
        lambda model: closing_over(Settings(model)),
        lambda model: closing_over(Keeper({"model": model})),
        lambda model: closing_over({"tool": closing_over(model)}),
        lambda model: closing_over({"stop_token": model}),
        lambda model: with_default({"model": model}),
        lambda model: partial(taking, settings={"model": model}),
        lambda model: Keeper([model]),
    ],
)
def test_plain_data_counts(make_agent):
    weak = fingerprint_of(make_agent("weak"))
    assert weak == fingerprint_of(make_agent("weak")) != fingerprint_of(make_agent("strong"))
    assert not weak.unseen


def with_key(api_key):
    return lambda task, hint: len(api_key)


@pytest.mark.parametrize(
    "make_agent",
    [
        with_key,
        lambda key: closing_over({"model": "m", "api_key": key}),
        lambda key: closing_over({"headers": {"x": f"sk-{key * 8}"}}),
        lambda key: partial(taking, password=key),
    ],
)
def test_a_secret_does_not_count(make_agent):
    assert fingerprint_of(make_agent("old1")) == fingerprint_of(make_agent("new2"))


def test_what_playing_changes_does_not_count_and_what_the_user_changes_does():
    calls = []
    settings = {"model": "weak", "calls": calls, "turns": 0}
    with playing():
        before = fingerprint_of(closing_over(settings))
        calls.append(threading.Lock())
        settings["turns"] += 1
    assert fingerprint_of(closing_over(settings)) == before
    assert fingerprint_of(closing_over({"model": "weak", "calls": calls, "turns": 0})) == before
    settings["model"] = "strong"
    assert fingerprint_of(closing_over(settings)) != before


@pytest.mark.parametrize("guard", ["", "if True: "], ids=["from the command line", "not at the top of the file"])
def test_a_scripts_settings_count_where_its_text_does_not_show_them(guard, monkeypatch):
    Path("script.py").write_text(f"import sys\n{guard}settings = dict(model=sys.argv[1])\nrun = lambda: settings")
    monkeypatch.syspath_prepend(Path.cwd())
    fingerprints = []
    for model in ("weak", "weak", "strong"):
        monkeypatch.delitem(sys.modules, "script", raising=False)
        monkeypatch.setattr(sys, "argv", ["script.py", model])
        fingerprints.append(fingerprint_of(locate("env.run", "script:run")))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_an_object_whose_settings_cannot_be_read_is_named():
    assert fingerprint_of(closing_over({"db": sqlite3.connect(":memory:")})).unseen == ("Connection",)
    assert fingerprint_of(Forgetter({"model": "weak"})).unseen == ("Forgetter",)
    assert not fingerprint_of(closing_over([threading.Lock(), threading.Event()])).unseen


def test_a_stronger_agent_does_not_get_the_weaker_ones_results():
    def success(model, **folder):
        return train(closing_over({"model": model}), TASKS, overrides=QUICK, **folder).results["none"]["success"]

    assert (success("weak"), success("strong")) == (0, 1)
    success("weak", output_dir="out")
    with pytest.raises(MempiError, match=r"env\.run\.data changed"):
        success("strong", output_dir="out")


def test_an_agent_that_cannot_be_told_is_reused_only_in_a_folder_that_the_user_names():
    calls = []

    def make_agent(client):
        return lambda task, hint: calls.append(task) or float(client.model == "strong")

    weak, strong = (train(make_agent(Forgetter({"model": m})), TASKS, overrides=QUICK) for m in ("weak", "strong"))
    assert (weak.results["none"]["success"], strong.results["none"]["success"], len(calls)) == (0, 1, 2)
    same_agent = make_agent(Forgetter({"model": "strong"}))
    train(same_agent, TASKS, output_dir=strong.folder, overrides=QUICK)
    assert len(calls) == 2
    compared = evaluate(same_agent, TASKS, overrides=[f"run={strong.folder}"])
    assert "other settings" not in (compared.folder / "table.md").read_text()
