import csv
import json
import shutil
from pathlib import Path
from typing import ClassVar

import pytest
from conftest import need_module
from helpers import DOORS, Parrot, config, evaluated, read_jsonl

from mempi import Guidance, MempiError
from mempi.memory.baseline_base import Baseline
from mempi_eval import evaluate
from mempi_train.launching import run_training

STORED = Path(__file__).parents[1] / "stored"
HOSTILE = '=1+1 </script><img src=x onerror="window.hit=1"> $a_b$ | \\input{x}'


class Learner(Baseline):
    """Finds the password only after it has seen a failure."""

    needs_bank = False
    fits: ClassVar = []

    def __init__(self, hint="x", knows=False):
        super().__init__(hint=hint)
        self.knows = knows

    def fit(self, bank, play):
        self.fits.append(self)

    def advise(self, contexts):
        return [Guidance(self.chosen["hint"] if self.knows or each.earlier else None) for each in contexts]

    def observe(self, episode):
        self.knows = not episode.success


def learner(name, **options):
    settings = "".join(f",{key}:{value}" for key, value in options.items())
    return f"+memory.{name}={{_target_:helpers.Learner{settings}}}"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setattr("helpers.Learner", Learner, raising=False)
    Learner.fits.clear()


def by_name(results):
    return {row["memory"]: row for row in results["results"]}


def test_attempts_bring_their_control_and_are_measured_against_it():
    options = "memories=[none,again,once]", learner("again"), learner("once", knows="true")
    rows = by_name(evaluated(*DOORS, *options, "compare.retrying=[retry,again]", "compare.attempts=3"))
    assert [(name, row["attempt_budget"], row["attempts"]) for name, row in rows.items()] == [
        ("none", 1, 1),
        ("again", 3, 1.5),
        ("once", 1, 1),
        ("retry", 3, 2),
    ]
    assert (rows["again"]["success"], rows["again"]["first_success"]) == (1, 0.5)
    assert [rows["again"]["versus"][key] for key in ("baseline", "difference", "helped")] == ["retry", 0.5, 1]
    assert [rows["once"]["versus"][key] for key in ("baseline", "helped", "harmed")] == ["none", 1, 1]
    counted = [line for line in read_jsonl("out/episodes.jsonl") if line["memory"] == "again" and line["counted"]]
    assert [line["attempt"] for line in counted] == [1, 0]


def test_the_report_says_what_learned_and_what_steered():
    options = *DOORS, "memories=[a,b]", learner("a"), learner("b"), "compare.online_batch=1"
    results = evaluated(*options, "compare.online=[a]")
    assert [(row["mode"], row["success"]) for row in results["results"]] == [("online", 0), ("frozen", 0.5)]
    assert results["notes"][0].startswith("Online: a ") and "Cumulative cost" in Path("out/report.html").read_text()
    assert "Hidden checks decided" in evaluated(*DOORS, "memories=[retry]", "compare.oracle=true")["notes"][0]
    with pytest.raises(MempiError, match="none does not learn"):
        evaluated(*DOORS, "compare.online=[none]")


def test_pass_at_k(monkeypatch):
    monkeypatch.setattr(Parrot, "act", lambda _, turns: ["x" if turn.seed % 2 else "" for turn in turns])
    measures = evaluated(*DOORS, "compare.samples=10")["results"][0]["measures"]
    assert 0.2 < measures["pass@1"] < measures["pass@2"] < measures["pass@10"] == 1


def test_an_interrupted_comparison_goes_on(monkeypatch):
    played, act = [], Parrot.act

    def counting(self, turns):
        if len(played) == 3:
            played.append("stop")
            raise KeyboardInterrupt
        played.append((turns[0].task.id, turns[0].hint))
        return act(self, turns)

    monkeypatch.setattr(Parrot, "act", counting)
    options = *DOORS, "memories=[a,b]", learner("a"), learner("b", knows="true"), "rollout.batch_size=1"
    with pytest.raises(KeyboardInterrupt):
        evaluated(*options)
    assert [row["success"] for row in evaluated(*options)["results"]] == [0.5, 0.5]
    assert len(played) == len(set(played)) == 5 and len(Learner.fits) == 2
    assert not list(Path("out").glob(".unfinished"))


def test_a_fitted_memory_serves_another_agent():
    Path("bank.csv").write_text("task,hint\nlocked,x\n")
    evaluated(*DOORS, "memories=[retrieval]", "bank=bank.csv")
    Path("out").rename("first")
    results = evaluated(*DOORS[:3], "agent=tiny", "memories=[retrieval]", "compare.fitted=first")
    assert results["results"][0]["speak_rate"] == 1 and results["results"][0]["agent_tokens"] > 0
    with pytest.raises(MempiError, match="holds no memories/memrl"):
        evaluated("agent=tiny", "memories=[memrl]", "memory_models.embedding=tiny", "compare.fitted=first")


def test_mem0_without_extraction_is_labelled_in_every_table(capsys):
    need_module("mem0")
    Path("bank.csv").write_text("task,hint\nlocked,x\n")
    run("one", *DOORS, "memories=[mem0]", "bank=bank.csv", "memory_models.embedding=tiny", "memory.mem0.k=1")
    assert "mem0 (k=1, no extraction)" in capsys.readouterr().out
    evaluated("merge=[one]")
    for name in ("report.html", "table.md", "table.csv", "table.tex"):
        assert "no extraction)" in Path("one", name).read_text() and "no extraction)" in Path("out", name).read_text()


def run(folder, *overrides):
    evaluate(config=config(f"output_dir={folder}", "tokenizer=tiny", *overrides, name="eval"))


def test_seeds_memories_and_suites_merge():
    for seed in (0, 1):
        run(f"doors{seed}", *DOORS, f"seed={seed}")
        run(f"doors{seed}b", *DOORS, f"seed={seed}", "memories=[none,a]", learner("a", knows="true"))
    run("errands", "agent=reference", "max_tasks.test=4", "memories=[none,a]", learner("a"))
    rows = evaluated("merge=[doors*,errands]")["results"]
    assert [(row["suite"], row["memory"], row.get("seeds"), row["success"]) for row in rows] == [
        *[("doors", "none", 2, 0.5), ("doors", "a", 2, 0.5), ("errands", "none", 1, 1), ("errands", "a", 1, 1)],
        *[("mean", "none", None, 0.75), ("mean", "a", None, 0.75)],
    ]
    assert (rows[1]["versus"]["helped"], rows[1]["versus"]["harmed"]) == (1, 1)


def test_a_sweep_merges_into_a_curve():
    for steps in (1, 2):
        run(f"steps{steps}", "agent=reference", "max_tasks.test=4", f"rollout.max_steps={steps}")
    rows = evaluated("merge=[steps*]")["results"]
    assert [(row["varied"], row["success"]) for row in rows] == [({"rollout.max_steps": n}, n - 1) for n in (1, 2)]
    assert "Success against rollout.max_steps" in Path("out/report.html").read_text()


def test_what_cannot_be_merged_is_named():
    run("one", *DOORS)
    shutil.copytree("one", "two")
    Path("two/episodes.jsonl").write_text(Path("two/episodes.jsonl").read_text().replace('"failure"', '"success"'))
    for pattern, message in {"nowhere": "is no folder", "one,two": "and disagree"}.items():
        with pytest.raises(MempiError, match=message):
            evaluated(f"merge=[{pattern}]")
    Path("two/episodes.jsonl").write_text("{}\n[1\n")
    with pytest.raises(MempiError, match="line 2: not an episode"):
        evaluated("merge=[two]")


def test_a_run_of_the_first_release_opens_merges_and_goes_on():
    shutil.copytree(STORED / "run-1", "old")
    before = by_name(json.loads(Path("old/results.json").read_text()))
    merged = by_name(evaluated("merge=[old]"))
    assert {name: row["success"] for name, row in merged.items()} == {n: row["success"] for n, row in before.items()}
    shutil.rmtree("old/guide")
    run_training(config("experiment=smoke", "guide.lora.rank=2", "output_dir=old", "memories=[distilled,mempi]"))
    after = by_name(json.loads(Path("old/results.json").read_text()))
    assert all(after[name][key] == before[name][key] for name in after for key in ("success", "hint_tokens"))


@pytest.fixture
def hostile_report(monkeypatch):
    monkeypatch.setattr(Learner, "caveat", HOSTILE, raising=False)
    monkeypatch.setattr(Learner, "advise", lambda _, contexts: [Guidance(HOSTILE) for _ in contexts])
    monkeypatch.setattr(Parrot, "act", lambda _, turns: ["x" if turn.hint else "" for turn in turns])
    evaluated(*DOORS, "memories=[none,a_b]", learner("a_b"))
    return Path("out")


def test_text_stays_text_in_the_tables(hostile_report):
    rows = list(csv.DictReader((hostile_report / "table.csv").open()))
    assert rows[1]["caveat"] == f"'{HOSTILE}" and float(rows[1]["success_low"]) < 0.5
    assert "a\\_b &" in (hostile_report / "table.tex").read_text()
    assert "\\<img" in (hostile_report / "table.md").read_text()


@pytest.mark.draws
@pytest.mark.usefixtures("browser")
def test_the_page_browses_episodes_in_a_browser(hostile_report):
    from playwright.sync_api import sync_playwright

    from mempi_envs.web.browser import find_browser

    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=find_browser()).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((hostile_report / "report.html").resolve().as_uri())
        assert page.locator("article").count() == 2 and page.locator("figure svg").count() == 2
        for effect, task in {"helped": "9 locked", "harmed": "9 open"}.items():
            page.select_option("#filter", effect)
            assert page.locator("article > h4").all_inner_texts() == [f"{task}: {effect}"]
        assert page.locator(".hint").inner_text() == HOSTILE
        assert not page.evaluate("window.hit") and len(requests) == 1


def test_runs_that_differ_in_a_newer_option_are_not_pooled():
    for seed, power in enumerate((0, 1)):
        evaluated("agent=tiny", "max_tasks.test=2", f"seed={seed}", f"agent.length_penalty={power}")
        Path("out").rename(f"run{seed}")
    assert [row["varied"] for row in evaluated("merge=[run*]")["results"]] == [
        {"agent.length_penalty": n} for n in (0, 1)
    ]
