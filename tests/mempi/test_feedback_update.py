"""Updating a guide from scored records alone."""

import random
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import config, tiny_guide

from mempi import Guide, MempiError
from mempi.feedback.gate import Behaviour, cautious_values, judge
from mempi.feedback.logged import Logged
from mempi.feedback.options import UpdateConfig
from mempi.feedback.records import Record
from mempi.feedback.store import FeedbackStore
from mempi.feedback.update import update_guide
from mempi.feedback.versions import Versions
from mempi.finetuning.sft import fine_tune
from mempi.learner.critic import Critic
from mempi.learner.evidence import Evidence
from mempi.objective.off_policy import correlation_z
from mempi.serving.exploration import Advice, Arms
from mempi.types import Entry, Guidance
from mempi_train.commands.feedback import run_feedback

TASKS = [f"{number} {door}" for number in range(4) for door in ("locked", "open")]
UPDATE = ("store=store", "action=update", "update.epochs=12", "update.learning_rate=3e-3", "update.batch_size=4")


def score(task, hint):
    return float(hint == "x" if "locked" in task else not hint)


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    """A guide that mostly gives the wrong password, and what serving it recorded."""
    guide, rng, arms, folder = tiny_guide(), random.Random(0), Arms(0.2, 0.4), tmp_path_factory.mktemp("guide")
    bank = [Entry(task, "", hint) for task in TASKS for hint in "yyx"]
    fine_tune(guide, bank, epochs=40, learning_rate=1e-2, batch_size=8, seed=0)
    guide.save_pretrained(folder)
    shown = [(task, "", None) for task in rng.choices(TASKS, k=400)]
    usual, sampled = (
        [Advice(each.text, 0.5, p) for each, p in guide.advise_with_likelihood(shown, 0.0, heat)] for heat in (0, 1)
    )
    records = []
    for number, (context, own, other) in enumerate(zip(shown, usual, sampled, strict=True)):
        arm = arms.draw(rng.random())
        got = {"held-out": Guidance(), "usual": own, "exploring": other}[arm]
        chances = arms.probability(got, own), arms.hint_probability(own), arms.holdout
        outcome = score(context[0], got.text)
        records.append(Record(str(number), 0, None, "v", *context, arm, got.text, 0.5, *chances, outcome))
    return folder, records


def updated(folder, records):
    with closing(FeedbackStore(Path("store"), create=True)) as store:
        store.add(records)
    versions = Versions(Path("store"))
    versions.start_from(folder)
    run_feedback(config(*UPDATE, name="feedback"))
    return versions


def test_both_heads_learn_from_feedback(traffic):
    versions = updated(*traffic)
    old, new = (Guide.from_pretrained(versions.folder(each)) for each in versions.lineage)
    assert [old.advise(task).text for task in TASKS] == ["y"] * 8
    assert [new.advise(task).text for task in TASKS] == ["x", None] * 4


def test_an_update_from_shuffled_scores_is_rejected(traffic, capsys):
    folder, records = traffic
    scores = random.Random(0).sample([each.score for each in records], len(records))
    versions = updated(folder, [replace(each, score=own) for each, own in zip(records, scores, strict=True)])
    assert len(versions.lineage) == 1 and "rejected" in capsys.readouterr().out


def served(number, task, hint, probability, outcome):
    return Record(str(number), 0, None, "v", task, "", None, "usual", hint, 1.0, probability, 0.9, 0.1, outcome)


def sure_of(hint):
    guide = tiny_guide()
    fine_tune(guide, [Entry(task, "", hint) for task in TASKS], epochs=60, learning_rate=1e-2, batch_size=8, seed=0)
    return guide


def test_exploration_widens_only_where_the_guides_hint_fails():
    guide = sure_of("y")
    records = [served(number, task, "y", 1.0, float("open" in task)) for number, task in enumerate(TASKS * 30)]

    def share_of_others(task):
        sampled = guide.advise_batch([(task, "")] * 100, threshold=0.0, temperature=1.0)
        return sum(each.text != "y" for each in sampled) / 100

    assert share_of_others("0 locked") < 0.1
    update_guide(guide, records, UpdateConfig(epochs=30, learning_rate=3e-3, batch_size=4))
    assert share_of_others("0 open") < 0.2 < 0.5 < share_of_others("0 locked")


@pytest.mark.parametrize("seed", range(5))
def test_the_gate_sees_no_loss_in_a_rarely_served_wording_that_works_as_well(seed):
    rng = random.Random(seed)
    hints = rng.choices(["y", "x", None], [0.8, 0.1, 0.1], k=400)
    records = [
        served(number, rng.choice(TASKS), hint, 0.8 if hint == "y" else 0.1, float(bool(hint)))
        for number, hint in enumerate(hints)
    ]
    guide = tiny_guide()
    training, held_out = (Logged(guide, part, [1.0] * len(part)) for part in (records[:300], records[300:]))
    evidence = Evidence()
    for situation, record in zip(training.situations, training.records, strict=True):
        evidence.add_played(situation, record.hint, record.score)
    critic = Critic(evidence)

    def always(hint):
        agrees = torch.tensor([record.hint == hint for record in held_out.records])
        values = cautious_values(critic, held_out, [hint] * 100)
        return Behaviour(torch.ones(100, dtype=torch.bool), agrees, torch.zeros(100), values)

    expected = cautious_values(critic, held_out, hints[300:])
    assert abs(judge(always("y"), always("x"), held_out, expected, 0.05, 0.02).gain) < 0.02
    assert judge(always("y"), always("never tried"), held_out, expected, 0.05, 0.02).gain < -0.02


def test_too_little_feedback_is_refused(traffic):
    with pytest.raises(MempiError, match="needs about 120"):
        update_guide(tiny_guide(), traffic[1][:50], UpdateConfig())
    with pytest.raises(MempiError, match="same score"):
        update_guide(tiny_guide(), [replace(each, score=1.0) for each in traffic[1]], UpdateConfig())


def test_the_gate_refuses_to_drop_hints_that_help_on_hard_tasks():
    """Moving away from them goes with the scores, yet they win half of what silence loses."""
    hard = torch.arange(200) < 100
    everywhere = torch.ones(200, dtype=torch.bool)
    scores = (~hard | (torch.arange(200) % 2 == 0)).float()
    logged = SimpleNamespace(spoke=everywhere, scores=scores, probability=torch.ones(200), recency=torch.ones(200))
    old = Behaviour(everywhere, everywhere, torch.zeros(200), torch.zeros(200))
    verdict = judge(old, Behaviour(everywhere, ~hard, -5.0 * hard, old.values), logged, old.values, 0.05, 0.02)
    assert verdict.p_value < 0.001 and verdict.gain == -0.25 and "were working" in verdict.refusal


def test_the_gate_passes_a_version_that_follows_a_change_in_the_world():
    """Half the tasks' hints worked in the older records, and fail in the newest third."""
    age = torch.arange(600).flip(0)
    moved = torch.arange(600) % 2 == 0
    scores = torch.where(moved, age >= 200, torch.arange(600) % 8 > 1).float()
    everywhere = torch.ones(600, dtype=torch.bool)
    old = Behaviour(everywhere, everywhere, torch.zeros(600), torch.zeros(600))
    new = Behaviour(everywhere, ~moved, -5.0 * moved, old.values)

    def p_value(recency):
        logged = SimpleNamespace(spoke=everywhere, scores=scores, probability=torch.ones(600), recency=recency)
        return judge(old, new, logged, torch.zeros(600), 0.05, 0.02).p_value

    assert p_value(0.5 ** (age / 100)) < 1e-6 < 1e-3 < p_value(torch.ones(600))


@pytest.mark.parametrize("half_life", [float("inf"), 50])
def test_unrelated_scores_pass_the_test_as_often_as_its_level_says(half_life):
    recency = 0.5 ** (torch.arange(100) / half_life)
    generator = torch.Generator().manual_seed(0)
    shifts = torch.rand(2000, 100, generator=generator) ** 4
    scores = (torch.rand(2000, 100, generator=generator) < 0.7).float()
    assert 0.03 < sum(correlation_z(*pair, recency) > 1.645 for pair in zip(shifts, scores, strict=True)) / 2000 < 0.08
