"""A run is planned to end within its budget, and a later command in its folder pays only for what is new."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import counting
import pytest
from conftest import variant
from counting import SMALL, calls, count, doors, run
from helpers import read_jsonl
from hypothesis import given
from hypothesis import strategies as st

from mempi import MempiError, RolloutResult, read_episodes
from mempi.utils.seeding import derive_seed
from mempi_configs.schema import GrpoConfig, SpendingConfig, TrainConfig
from mempi_eval import evaluate
from mempi_train import train
from mempi_train.planning.shares import Needs, is_of_use, least_useful, share
from mempi_train.rl import table_learner

THREE = "memories=[none,distilled,mempi]"


@pytest.fixture(autouse=True)
def _progress_is_heard(caplog):
    caplog.set_level("INFO")


def trained(*overrides, tasks=None, agent=run, folder="out"):
    return train(agent, tasks or doors(80), output_dir=folder, overrides=[*SMALL, "distill.epochs=2", *overrides])


def paid_since(start):
    return [line.split("\t") for line in calls()[start:]]


@pytest.mark.parametrize(
    ("budget", "options"),
    [
        (300, []),
        (1500, ["memories=[]", "algo.max_staleness=2"]),
        (700, ["algo=ppo", "distill.search=true", "memories=[mempi,expert_iteration]"]),
        variant(1500, []),
        variant(5000, []),
    ],
)
def test_a_budget_is_nearly_spent_never_exceeded_and_the_table_is_what_was_paid(budget, options, caplog):
    result = trained(f"spending.max_episodes={budget}", *options)
    result.require_complete()
    rows = read_episodes("out")
    assert 0.8 * budget < count() <= budget and result.guide
    assert Counter((row.task_id, repr(row.hint)) for row in rows) == Counter((t, h) for t, h, _ in paid_since(0))
    assert caplog.text.index("the budget has") < caplog.text.index("collecting")
    lines = read_jsonl("out/metrics.jsonl")
    learning = [row for row in rows if row.purpose not in ("comparison", "fitting")]
    collected = sum(row.purpose == "collection" for row in rows)
    assert sum(line.get("episodes", 0) for line in lines) + collected == len(learning)
    assert [line for line in lines if line["stage"] == "validation"][-1]["episodes_paid"] == len(learning)
    if "memories=[]" not in options:
        assert result.results["mempi"]["total_fit_episodes"] == len(learning)


def test_retries_and_probes_count_too():
    def flaky(task, hint, seed):
        result = run(task, hint, seed)
        if derive_seed(count()) % 12 == 0 or (hint and task.id.endswith("7")):
            raise RuntimeError("ran out of turns")
        return result

    result = trained("spending.max_episodes=500", THREE, agent=flaky)
    rows = read_episodes("out")
    assert len(rows) == count() <= 500 and len(result.results) == 3
    assert any(row.is_probe for row in rows) and any(row.outcome == "fault" for row in rows)


@pytest.mark.parametrize(("option", "cap"), [("max_tokens", 6000), variant("max_cost", 0.012)])
def test_a_cap_on_tokens_or_cost_ends_in_a_guide_and_a_table(option, cap):
    result = trained(f"spending.{option}={cap}", "env.token_price=2", THREE)
    result.require_complete()
    rows = read_episodes("out")
    spent = sum(row.tokens if option == "max_tokens" else row.cost for row in rows)
    assert 0.7 * cap < spent <= cap and len(result.results) == 3
    assert sum(row.cost for row in rows) == pytest.approx(json.loads(Path("out/usage.json").read_text())["cost"])


def test_a_useless_budget_is_refused_unpaid_and_the_one_that_it_names_works(capsys, caplog):
    for more in ([], ["dry_run=true"]):
        with pytest.raises(MempiError) as refusal:
            trained("spending.max_episodes=100", THREE, *more)
    least = re.search(r"max_episodes=100 is too small.*Give at least (\d+)", capsys.readouterr().out)[1]
    assert not count() and "budget" in str(refusal.value)
    trained(f"spending.max_episodes={least}", THREE, "dry_run=true")
    plan = re.search(r"budget: (.*)", capsys.readouterr().out)[1]
    trained(f"spending.max_episodes={least}", THREE, "seed=1").require_complete()
    assert plan in caplog.text and count() <= int(least)
    assert any(row.purpose == "training" for row in read_episodes("out"))


def test_collection_goes_past_its_share_until_it_has_found_something():
    def hard(task, hint, seed):
        result = run(task, hint, seed)
        return RolloutResult(float(count() > 110), messages=result.messages)

    assert trained("spending.max_episodes=200", "memories=[]", "env.concurrency=0", agent=hard).guide
    assert sum(row.purpose == "collection" for row in read_episodes("out")) > 110 and count() <= 200


@given(
    st.builds(Needs, *(st.integers(*bounds) for bounds in [(0, 5000), (1, 600), (1, 300), (0, 2000), (0, 2)])),
    st.integers(0, 20_000),
)
def test_the_shares_of_a_useful_budget_fit_into_it(needs, extra):
    config = TrainConfig(algo=GrpoConfig(), spending=SpendingConfig(max_episodes=10**6))
    episodes = least_useful(config, needs) + extra
    shares = share(config, needs, episodes)
    assert not is_of_use(config, needs, least_useful(config, needs) - 1)
    assert shares.total <= episodes and shares.comparison == needs.comparison and shares.stage_two > 0


def test_a_higher_budget_an_added_memory_and_the_same_command_pay_only_for_what_is_new():
    trained("spending.max_episodes=250", THREE)
    first = read_episodes("out")
    trained("spending.max_episodes=250", THREE)
    assert count() == len(first)

    trained("spending.max_episodes=1100", THREE).require_complete()  # collects more, and so trains anew
    trained("spending.max_episodes=1500", THREE).require_complete()  # goes on from the checkpoint
    rows = read_episodes("out")
    assert 1300 < count() == len(rows) == len({row.key for row in rows}) <= 1500 and set(first) <= set(rows)
    assert sum(row.memory == "none" for row in rows) == sum(row.memory == "none" for row in first)
    collected = [(row.task_id, row.seed) for row in rows if row.purpose == "collection"]
    assert len(collected) == len(set(collected)) > sum(row.purpose == "collection" for row in first)

    guide = Path("out/guide/adapter_model.safetensors").read_bytes()
    more = "memories=[none,distilled,mempi,retrieval,expert_iteration]"
    with pytest.raises(MempiError, match="too small"):
        trained("spending.max_episodes=1500", more)
    assert count() == len(rows) and Path("out/results.json").exists()
    trained("memories=[none,distilled,mempi,retrieval]")
    assert {row.memory for row in set(read_episodes("out")) - set(rows)} == {"retrieval"}
    assert Path("out/guide/adapter_model.safetensors").read_bytes() == guide
    with pytest.raises(MempiError, match=r"over spending\.max_episodes=300"):
        trained("spending.max_episodes=300", THREE)


def test_a_guide_that_is_trained_anew_stretches_the_replayed_steps_as_their_budget_did(monkeypatch):
    step_costs = []
    monkeypatch.setattr(table_learner, "updates_in_step", lambda config, progress, cost: step_costs.append(cost) or 1)
    trained("spending.max_episodes=150", "memories=[]")
    first = list(step_costs)
    trained("spending.max_episodes=400", "memories=[]")
    assert max(first) > 1 / table_learner.LEARNING_STEPS
    assert step_costs[len(first) : 2 * len(first)] == first


def test_expert_iteration_iterates_although_stage_two_is_validated_only_once():
    options = [
        "distill.epochs=20",
        "algo.steps=2",
        "memories=[expert_iteration]",
        "memory.expert_iteration.episodes=200",
    ]
    search = trained(*options).results["expert_iteration"]["search"]
    assert max(tried["round"] for tried in search) == 2


def test_a_bank_that_is_collected_after_stage_two_has_its_episodes_kept_back():
    first = trained("algo.steps=0", "memories=[]", folder="first")
    start = count()
    options = [f"guide.checkpoint={first.folder}", "memories=[none,retrieval,mempi]", "spending.max_episodes=600"]
    trained(*options).require_complete()
    assert len(read_jsonl("out/bank.jsonl")) == len(read_jsonl("first/bank.jsonl")) and count() - start <= 600


def test_a_cap_on_tokens_allows_for_dearer_hinted_episodes():
    def wordy(task, hint, seed):
        return replace(run(task, hint, seed), tokens=40 if hint else 10)

    trained("spending.max_tokens=8000", THREE, agent=wordy).require_complete()
    assert sum(row.tokens for row in read_episodes("out")) <= 8000


def test_a_begun_run_is_held_to_its_budget_before_it_pays_more():
    trained("spending.max_episodes=200", THREE, "stop_after=bank")
    paid = count()
    with pytest.raises(MempiError, match="too small"):
        trained("spending.max_episodes=200", THREE)
    with pytest.raises(MempiError, match=r"began with spending\.max_episodes=200"):
        trained(THREE)
    assert count() == paid

    trained("spending.max_episodes=null", "algo.steps=1", THREE).require_complete()
    paid = count()
    with pytest.raises(MempiError, match="too small"):
        trained(f"spending.max_episodes={paid + 50}", "algo.steps=1", THREE, "compare.samples=4")
    assert count() == paid and Path("out/results.json").exists()


def test_added_tasks_are_learned_and_no_old_training_task_is_played_again():
    options = ["algo.steps=3", "distill.epochs=40", "distill.learning_rate=5e-3", THREE]
    old_tasks = doors(40, "ab")
    new_tasks = doors(30, "x", first=40)
    before = trained(*options, tasks=old_tasks)
    assert before.guide.advise_batch([("Door 99 is x", "")], threshold=0)[0].text != "x"
    paid = count()
    old_training = {row.task_id for row in read_episodes("out") if row.split == "train"}
    after = trained(*options, tasks=old_tasks + new_tasks)
    assert not old_training & {task_id for task_id, _, _ in paid_since(paid)}
    assert any(row.purpose == "training" and row.step > 3 for row in read_episodes("out"))
    hints = after.guide.advise_batch([(f"Door 99 is {key}", "") for key in "abx"], threshold=0)
    assert [hint.text for hint in hints] == list("abx")
    assert count() == len(read_episodes("out")) and Path("out/earlier/1/guide").is_dir()

    for changed in (old_tasks[1:] + new_tasks, doors(40, "ba") + new_tasks):
        with pytest.raises(MempiError, match=r"env\.tasks"):
            trained(*options, tasks=changed)


def test_logs_and_exploration_combine():
    logged = [{"role": "user", "content": "Open the safe"}, {"role": "assistant", "content": "turn the dial"}]
    Path("logs.jsonl").write_text(json.dumps({"messages": logged, "success": True}))
    options = ["logs=logs.jsonl", "stop_after=bank"]
    trained(*options, folder="alone")
    assert not count() and len(read_jsonl("alone/bank.jsonl")) == 1
    for _ in range(2):
        trained(*options, "collect.source=explore")
    bank = read_jsonl("out/bank.jsonl")
    assert "dial" in bank[0]["hint"] and len(bank) > 10 and count() == len(read_episodes("out"))


def test_a_run_is_charged_for_the_collection_that_another_run_paid_for():
    options = ["spending.max_episodes=250", "memories=[mempi]", "stage_dir=shared"]
    first = trained(*options, folder="first")
    second = trained(*options, folder="second")
    assert count() == len(read_episodes("first")) + len(read_episodes("second"))
    assert len(read_episodes("second")) < len(read_episodes("second", borrowed=True)) == len(read_episodes("first"))
    assert first.results["mempi"]["total_fit_episodes"] == second.results["mempi"]["total_fit_episodes"]


def test_an_evaluation_adds_to_its_folder_and_a_repeated_one_measures_again():
    def evaluated(*overrides):
        start = count()
        evaluate(run, {"test": doors(10)}, output_dir="out", overrides=["tokenizer=tiny", *overrides])
        return count() - start

    with pytest.raises(MempiError, match="Give at least 10"):
        evaluated("memories=[none]", "spending.max_episodes=9")
    both = ["memories=[none,retry]", "compare.attempts=1"]
    assert [evaluated("memories=[none]"), evaluated(*both), evaluated(*both)] == [10, 10, 20]
    assert len(read_episodes("out")) == 40


def test_the_table_holds_no_secret():
    key = "sk-live-4eC39HqLyjWDarjtT1zdp7dc"

    def careless(task, hint):
        return RolloutResult(1.0, messages=[{"role": "assistant", "content": f"curl -H 'Authorization: Bearer {key}'"}])

    trained(
        "algo.steps=1", "memories=[none]", "guide.prompt.max_hint_tokens=99", agent=careless, tasks=counting.doors(20)
    )
    assert "curl" in str(read_episodes("out")[0].messages)
    assert not [path for path in Path("out").rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
