"""Sweeps, through the commands: their names, their one table, and its report."""

import csv
import json
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
from helpers import DOORS, config, read_jsonl

from mempi import Guidance
from mempi.runtime.metrics import Tracker
from mempi_configs.run_names import folder_for
from mempi_configs.sweep_jobs import SweepJob
from mempi_eval import evaluate
from mempi_eval.merging import merge_runs
from mempi_eval.outcomes import Outcome, pair
from mempi_eval.report.publish import publish
from mempi_eval.variants import Setting, compare_settings

STORED = Path(__file__).parents[1] / "stored"
KNOWING = *DOORS, "tokenizer=tiny", "split=all", "memories=[none,a]", "+memory.a._target_=helpers.Knows"


class Knows:
    """Gives the password for the first `doors` locked doors."""

    def __init__(self, doors=0):
        self.doors = {f"{number} locked" for number in range(doors)}

    def advise(self, contexts):
        return [Guidance("x" if each.task.id in self.doors else None) for each in contexts]


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr("helpers.Knows", Knows, raising=False)

    def run(command, *options):
        monkeypatch.setattr(sys, "argv", [command, "--multirun", *options])
        import_module({"train": "mempi_train.commands.cli", "eval": "mempi_eval.cli"}[command]).main()

    return run


def test_a_sweep_ends_in_a_row_for_each_setting_pooled_over_its_seeds(sweep, capsys):
    sweep("eval", *KNOWING, "output_dir=study", "seed=0,1", "+memory.a.doors=0,10")
    rows = csv.DictReader(Path("study/merged/settings.csv").read_text().splitlines())
    assert [(row["setting"], row["memory"], row["seeds"], row["success"], row["difference"]) for row in rows] == [
        ("a.doors=0", "a", "2", "0.5", "-0.5"),
        ("a.doors=10", "a", "2", "1.0", ""),
    ]
    printed = capsys.readouterr().out.split("Settings against each other")[1]
    assert "a.doors=10 beat a.doors=0 by 0.500" in printed and "-0.500 [" in printed
    assert len(list(Path("study").glob("a.doors_*-seed_[01]/results.json"))) == 4


def setting(name, solved, tasks=range(20), seeds=(0,), attempts=1):
    outcomes = [Outcome("mempi", seed, str(task), task < solved, attempts) for task in tasks for seed in seeds]
    paired = pair(outcomes, ["mempi"])
    row = {"memory": "mempi", **paired.rate("mempi"), "attempt_budget": attempts}
    return Setting(name, ("", ""), {}, {"mempi": row}, paired, [])


def test_every_pair_is_tested_by_task_and_corrected():
    settings = [setting("a", 10), setting("b", 20), setting("c", 19, tasks=range(19, -1, -1), seeds=(1, 0))]
    found = compare_settings(settings, [])
    assert [row["best"] for row in found["rows"]] == [False, True, False]
    # McNemar's p for n tasks that only one side solves is 2 / 2**n, and Holm multiplies the least by three.
    assert {(pair["setting"], pair["baseline"]): pair["p_holm"] for pair in found["pairs"]} == pytest.approx(
        {("c", "b"): 1, ("a", "b"): 6 / 2**10, ("a", "c"): 4 / 2**9}
    )
    assert "one seed" in found["findings"][-1]


@pytest.mark.parametrize(
    ("other", "cause"), [({"attempts": 2}, "attempts"), ({"seeds": [1]}, "seed"), ({"tasks": range(15, 35)}, "tasks")]
)
def test_settings_that_cannot_be_paired_are_not_tested(other, cause):
    found = compare_settings([setting("a", 5), setting("b", 20, **other)], [])
    assert len(found["rows"]) == 2 and not found["pairs"] and cause in found["findings"][0]


def test_a_name_needs_no_quoting_and_keeps_jobs_apart():
    names = [SweepJob("", {"bank": each}).folder_name for each in ("../a b.csv", "../a,b.csv")]
    assert names[0] != names[1] and re.fullmatch(r"[\w.-]+", names[0])


def test_a_job_is_named_as_its_options_were_typed():
    assert SweepJob("", {"algo._target_": None, "seed": 0}).name == "algo._target_=null seed=0"


def test_a_run_is_found_by_its_hash_whatever_it_was_named():
    settings = config()
    plain = folder_for(settings, "errands")
    settings.sweep_job = SweepJob("", {"seed": 0})
    named = folder_for(settings, "errands")
    assert named.name == plain.name.replace("-", "-seed_0-")
    plain.mkdir(parents=True)
    assert folder_for(settings, "errands") == plain
    plain.rename(named)
    settings.sweep_job = None
    assert folder_for(settings, "errands") == named


@pytest.mark.variant
def test_a_training_sweep_names_its_folders_and_goes_on_in_a_plain_one(sweep):
    options = "experiment=smoke", "memories=[mempi]", "max_tasks.test=2", "guide.prompt.max_hint_tokens=4"
    options += "distill.enabled=false", "algo.imitation_weight=0"
    plain = folder_for(config(*options, "algo.reward.length_weight=0.0"), "errands")
    plain.mkdir(parents=True)
    sweep("train", *options, "seed=0,1", "algo.reward.length_weight=0.0,0.5")
    runs = {path.parent.name.rpartition("-")[0]: path.parent for path in Path("outputs").glob("*/guide")}
    assert runs.pop("errands") == plain
    assert set(runs) == {f"errands-reward.length_weight_{each}" for each in ("0.0-seed_1", "0.5-seed_0", "0.5-seed_1")}
    alone = folder_for(config(*options, "algo.reward.length_weight=0.5"), "errands")
    assert alone == runs["errands-reward.length_weight_0.5-seed_0"]

    (table,) = Path("outputs/sweeps").glob("reward.length_weight-seed-*")
    curve = json.loads((table / "results.json").read_text())["curves"]["reinforce/reward"]["reward.length_weight=0.5"]
    logged = [read_jsonl(run / "metrics.jsonl") for name, run in runs.items() if "0.5" in name]
    last = [[line["reward"] for line in lines if line["stage"] == "reinforce"][-1] for lines in logged]
    assert [curve[key][-1] for key in ("step", "low", "mean")] == pytest.approx([2, min(last), sum(last) / 2])


def test_each_budget_is_a_setting_in_a_sweep_and_in_a_merge(sweep):
    options = "experiment=smoke", "memories=[mempi]", "guide.prompt.max_hint_tokens=4"
    options += "distill.enabled=false", "algo.imitation_weight=0"
    sweep("train", *options, "spending.max_episodes=100,150")
    budgets = ["spending.max_episodes=100", "spending.max_episodes=150"]
    (table,) = Path("outputs/sweeps").glob("*/settings.csv")
    assert [row["setting"] for row in csv.DictReader(table.read_text().splitlines())] == budgets

    runs = sorted(path.parent for path in Path("outputs").glob("*/guide"))
    evaluations = [evaluate(config=config(f"run={run}", name="eval")).folder for run in runs]
    for folders in (runs, evaluations):
        assert [row["setting"] for row in merge_runs(folders, Path("merged"), [])["variants"]["rows"]] == budgets


@pytest.mark.draws
@pytest.mark.usefixtures("browser")
def test_the_report_of_a_sweep_opens_in_a_browser(monkeypatch):
    from playwright.sync_api import sync_playwright

    from mempi_envs.web.browser import find_browser

    monkeypatch.setattr("mempi_eval.report.page.charts", lambda *_: {})  # only the overlaid curves are drawn
    monkeypatch.setattr("mempi_eval.variants.CURVES", {"reinforce": ["reward"]})
    swept = {shutil.copytree(STORED / "run-3", Path(name)): {"note": f"<i>{name}</i>"} for name in "ab"}
    table = Path("table")
    publish(merge_runs(list(swept), table, ["none"], swept), table, Tracker())
    settings = ["note=<i>a</i>", "note=<i>b</i>"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_browser()).new_page()
        page.goto((table / "report.html").resolve().as_uri())
        assert page.locator("#settings > div td:first-child").all_inner_texts() == settings
        assert not page.locator("#pairs table").is_visible()
        page.click("#pairs summary")
        assert page.locator("#pairs tr:visible").count() == 2
        figure = page.locator("#curves figure", has_text="training tasks, reward")
        assert set(settings) <= set(figure.locator("svg text").all_text_contents())
