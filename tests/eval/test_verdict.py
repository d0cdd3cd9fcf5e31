"""What a run says of its two stages, and what they cost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DOORS, config, evaluated, read_jsonl, tiny_guide
from markdown_it import MarkdownIt

from mempi.episodes.cost import Cost
from mempi.runtime.metrics import Tracker
from mempi.runtime.training_record import TrainingRecord
from mempi.utils.files import write_json, write_jsonl
from mempi_eval import cells
from mempi_eval.report.publish import publish
from mempi_eval.verdict import verdict
from mempi_train.launching import run_training
from mempi_train.model_card import write_card

STORED = Path(__file__).parents[1] / "stored"
SMALL = "agent=tiny", "max_tasks.train=4", "max_tasks.validation=2", "max_tasks.test=2", "rollout.max_steps=3"


def judged(failed=(), **solved):
    outcomes = {name: (np.arange(40) < count).astype(float)[:, None] for name, count in solved.items()}
    return verdict([{"memory": name} for name in solved], outcomes, failed)


def test_a_win_a_loss_and_a_draw():
    win, loss = judged(none=30, distilled=10, mempi=30)
    assert win == (
        "Stage 2 beat Stage 1: success 0.750 against 0.250 on 40 tasks, "
        "a paired difference of +0.500 with the 95% interval [+0.318, +0.634]."
    )
    assert loss.startswith("Stage 1 did worse than no memory") and "[-0.634, -0.318]" in loss
    draw, _ = judged(none=0, distilled=10, mempi=12)
    assert draw.startswith("Stage 2 was not shown to beat Stage 1") and draw.endswith("which includes zero.")


def test_a_row_that_is_missing_is_named():
    *unknown, instead = judged(none=0, mempi=30)
    assert all("is not known: distilled was not played; add it to memories" in each for each in unknown)
    assert len(unknown) == 2 and instead.startswith("Stage 2 beat no memory")
    assert judged(["mempi"], none=0, distilled=9)[0] == "Whether Stage 2 beat Stage 1 is not known: mempi failed."
    assert judged(none=0, retrieval=9) == []


def test_unequal_attempts_are_not_judged():
    rows = [{"memory": "distilled"}, {"memory": "mempi", "attempt_budget": 3}]
    assert "different numbers of attempts" in verdict(rows, {})[0]


def stored(name="run-1", best_step=None):
    run = Path(shutil.copytree(STORED / name, "run"))
    if best_step is not None:
        state = max(run.glob("checkpoints/*/trainer.json"))
        write_json(state, {**json.loads(state.read_text()), "best_step": best_step})
    return run


def everywhere(run, capsys):
    publish(json.loads((run / "results.json").read_text()), run, Tracker(), run / "metrics.jsonl")
    write_card(run / "guide", run / "guide")
    return [capsys.readouterr().out, (run / "report.html").read_text(), (run / "guide/README.md").read_text()]


@pytest.mark.parametrize("name", ["run-1", "run-2", "run-3"])
def test_a_run_of_an_earlier_release_gets_its_verdict(name, capsys):
    for text in everywhere(stored(name), capsys):
        assert "not shown to beat Stage 1" in text and "Stage 1 was not shown to beat no memory" in text


def test_step_zero_is_never_called_stage_two(capsys):
    for text in everywhere(stored(best_step=0), capsys):
        assert "Stage 2 added nothing" in text and "The exported guide was not shown to beat Stage 1" in text
    results = evaluated(*SMALL, "run=run", "memories=[distilled,mempi]")
    assert results["verdict"][0].startswith("Stage 2 added nothing") and "none was not played" in results["verdict"][2]
    assert "mempi (step 0)" in capsys.readouterr().out

    Path("out").rename("compared")
    assert "With seeds [0] the exported guide is step 0's" in evaluated("merge=[compared]")["verdict"][0]
    tiny_guide().save_pretrained("other")
    results = evaluated(*SMALL, "run=run", "memories=[distilled,mempi]", "memory.mempi.path=other")
    assert "added nothing" not in " ".join(results["verdict"])


def test_without_its_checkpoints_the_weights_tell_step_zero():
    run = stored()
    shutil.rmtree(run / "checkpoints")
    assert TrainingRecord.read(run).exported_step() is None
    shutil.copy(run / "distilled/adapter_model.safetensors", run / "guide")
    assert TrainingRecord.read(run).exported_step() == 0


def test_an_unfinished_run_has_exported_no_step_and_its_budget_is_the_whole():
    run = stored(best_step=0)
    shutil.rmtree(run / "guide")
    write_jsonl(run / "metrics.jsonl", [{"stage": "validation", "step": 0, "episodes": 4}])
    record = TrainingRecord.read(run)
    assert record.exported_step() is None and record.costs(2)["stage 2"].episodes == 2 * 2 * 3 + 2 * 3


def test_a_run_without_stage_two_or_a_comparison_says_so():
    options = *DOORS, "guide=tiny", "distill.enabled=false", "algo.steps=0", "output_dir=run"
    run_training(config(*options, "memories=[]"))
    card = Path("run/guide/README.md").read_text()
    assert "Stage 2 was not run" in card and "no Stage 1" in card and "mempi and none were not played" in card


def test_a_run_that_only_compares_baselines_is_not_asked_for_a_guides_row():
    options = *DOORS, "guide=tiny", "distill.enabled=false", "algo.steps=0", "output_dir=run"
    run_training(config(*options, "memories=[none]"))
    assert json.loads(Path("run/results.json").read_text())["verdict"] == [
        "This run trained no guide (distill.enabled=false and algo.steps=0), so there is no stage to judge."
    ]


def test_each_row_has_what_it_cost_to_fit(capsys):
    run = stored("run-3")
    assert TrainingRecord.read(run).costs(2)["bank"] == Cost()  # the tasks' own solutions cost no episode
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("source: auto", "source: explore"))
    collected = read_jsonl(run / "trajectories.jsonl")
    write_jsonl(run / "trajectories.jsonl", [{**episode, "reported_tokens": 100} for episode in collected])
    tokens = 100 * len(collected)
    lines = read_jsonl(run / "metrics.jsonl")
    options = *SMALL, "run=run", "memories=[none,retrieval,distilled,mempi]"

    results = evaluated(*options)
    none, retrieval, distilled, mempi = ((r["total_fit_episodes"], r["total_fit_tokens"]) for r in results["results"])
    assert none == (0, 0) and distilled == (len(collected), tokens)
    assert retrieval[0] == len(collected) + 3 * 2 and retrieval[1] > tokens  # three values of k, on two tasks
    assert mempi == (len(collected) + 4 * 2 * 3 + 3 * 2 * 2, None)
    assert "for mempi they come from its config" in " ".join(results["notes"])
    assert cells.parts(results["results"])[2][-1][1:3] == [str(mempi[0]), "?"]
    assert max(len(line.rstrip()) for line in capsys.readouterr().out.splitlines() if "─" in line) <= 105

    counted = [each if each["stage"] == "distill" else {**each, "episodes": 5, "agent_tokens": 70} for each in lines]
    write_jsonl(run / "metrics.jsonl", counted)
    assert TrainingRecord.read(run).costs(2)["stage 2"] == Cost(35, 490)
    Path("out").rename("first")
    rows = evaluated(*options, "compare.fitted=first")["results"]
    assert (rows[1]["total_fit_episodes"], rows[1]["total_fit_tokens"]) == retrieval
    assert (rows[3]["total_fit_episodes"], rows[3]["total_fit_tokens"]) == (len(collected) + 35, tokens + 490)


@pytest.mark.parametrize(
    "text",
    ["<img src=x> ![a](b) **c** `d` ~~e~~", "a\n\n# b\n```", "# a", "> a", "- a", "---", "[a]: b", "\x1b[2J \ud800"],
)
def test_a_suites_name_and_a_note_stay_text(text, capsys):
    run = stored()
    plain = MarkdownIt().enable(["table", "strikethrough"])

    def structure(name):
        results = {**json.loads((run / "results.json").read_text()), "env": name, "notes": [name]}
        write_json(run / "results.json", results)
        console, _, card = everywhere(run, capsys)
        assert "\x1b" not in console
        blocks = plain.parse(card)
        return [each.type for block in blocks for each in [block, *(block.children or ())] if each.type != "text"]

    assert structure(text) == structure("plain")
