"""Which plays count, in a comparison and in a merge."""

import json
import random
import shutil
from pathlib import Path

import pytest
from helpers import DOORS, Parrot, evaluated

from mempi import Guidance, read_episodes
from mempi.utils.files import write_json
from mempi_configs.schema import CompareConfig
from mempi_eval.episode_needs import episodes_to_test
from mempi_eval.merging import merge_runs
from mempi_eval.outcomes import Outcome, pair

STORED = Path(__file__).parents[1] / "stored"
HINTED = *DOORS, "split=all", "memories=[none,hinted]", "+memory.hinted._target_=helpers.Hinted"


class Hinted:
    def advise(self, contexts):
        return [Guidance("x") for _ in contexts]


@pytest.fixture(autouse=True)
def _a_lucky_agent(monkeypatch):
    """It opens a door with a chance of 0.7 if it has a hint, and else of 0.4."""

    def act(turn):
        luck = random.Random(f"{turn.task.id} {turn.hint} {turn.seed}").random()
        password = "x" if "locked" in turn.task.id else ""
        return password if luck < (0.7 if turn.hint else 0.4) else "wrong"

    monkeypatch.setattr(Parrot, "act", lambda _, turns: list(map(act, turns)))
    monkeypatch.setattr("helpers.Hinted", Hinted, raising=False)


def width(figures):
    low, high = figures["interval"]
    return high - low


def plays(name, first, samples=(), temperature=0.8, task_id="task", attempts=1):
    further = [Outcome(name, 0, task_id, bool(success), 1, temperature, True) for success in samples]
    return [Outcome(name, 0, task_id, bool(first), attempts), *further]


def test_samples_narrow_the_intervals_of_a_comparison_and_of_its_merge():
    once = evaluated(*HINTED)["results"][1]
    shutil.rmtree("out")
    results = evaluated(*HINTED, "compare.samples=10")
    sampled = results["results"][1]
    assert width(sampled) < 0.7 * width(once) and width(sampled["versus"]) < 0.6 * width(once["versus"])
    assert (sampled["tasks"], sampled["first_play_success"]) == (20, once["success"])
    assert any("temperature 0.8" in note for note in results["notes"])

    played = [row for row in read_episodes("out") if row.memory == "hinted"]
    assert len(played) == episodes_to_test(CompareConfig(samples=10), "hinted", 20)
    assert sampled["success"] == pytest.approx(sum(row.success for row in played if row.temperature) / 200)

    merged = merge_runs([Path("out")], Path("merged"), ["none"])["results"][1]
    assert all(merged[key] == sampled[key] for key in ("success", "interval", "versus"))


def test_the_first_play_joins_only_samples_of_its_own_temperature():
    assert pair(plays("a", 1, [0, 0, 1]), ["a"]).successes["a"] == pytest.approx(1 / 3)
    assert pair(plays("a", 1, [0, 0, 1], temperature=0.0), ["a"]).successes["a"] == pytest.approx(2 / 4)


def test_samples_are_never_tested_against_first_plays():
    sampled = plays("sampled", 1, [0, 0])
    assert pair([*sampled, *plays("online", 1)], ["sampled", "online"]).test("sampled", "online")["difference"] == 0
    beside_a_retry = pair([*sampled, *plays("retry", 1, attempts=5)], ["sampled", "retry"])
    assert beside_a_retry.rate("sampled")["success"] == 0


def test_a_task_whose_samples_all_faulted_is_left_out_for_all():
    outcomes = [*plays("a", 1, [1]), *plays("b", 1, [0]), *plays("a", 1, [1], task_id="x"), *plays("b", 1, task_id="x")]
    assert pair(outcomes, ["a", "b"]).tasks == ["task"]


def test_a_merge_sums_the_faults_that_hints_caused():
    runs = [Path(shutil.copytree(STORED / "run-3", f"seed-{seed}")) for seed in (0, 1)]
    for seed, run in enumerate(runs):
        results = json.loads((run / "results.json").read_text())
        results["results"][-1]["hint_faults"] = 1 + seed
        write_json(run / "results.json", {**results, "seed": seed})
    merged = merge_runs(runs, Path("merged"), ["none"])
    assert merged["results"][-1]["hint_faults"] == 3
    assert sum("count as its failures: 3 for" in note for note in merged["notes"]) == 1
