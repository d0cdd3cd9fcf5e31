import json
import random
from pathlib import Path

import pytest

from mempi import RolloutResult
from mempi_train import train

TASKS = {"train": [f"door {n}" for n in range(20)], "validation": ["gate"], "test": ["hatch"]}
SMALL = ["experiment=smoke", "max_tasks.train=null", "memories=[none]", "env.concurrency=0"]


def pilot(wins, *overrides):
    def run(task, hint, temperature, seed):
        calls.append(1)
        won = wins(hint, temperature, random.Random(f"{seed} {hint}"))
        return RolloutResult(won, messages=[{"role": "assistant", "content": "x"}], tokens=10)

    calls = []
    train(run, TASKS, output_dir="out", overrides=[*SMALL, *overrides])
    return json.loads(Path("out/pilot.json").read_text()), len(calls)


@pytest.mark.parametrize(
    ("wins", "advice", "figures"),
    [
        (lambda hint, heat, _: bool(hint or heat), "Worth trying", {"bare_success": 0, "better_with_hint": 12}),
        (lambda hint, heat, _: bool(heat), "Doubtful", {"better_with_hint": 0, "noisy_tasks": 0, "own_hints": 12}),
        (lambda hint, heat, rng: rng.random() < 0.5, "cannot rule out", {"hinted_tasks": 12}),
        (lambda hint, heat, rng: rng.random() < (0.8 if hint else 0.4), "Worth trying", {"hinted_tasks": 12}),
        (lambda *_: True, "Not worth it", {"bare_success": 1}),
        (lambda *_: False, "Not yet", {"hinted_tasks": 0}),
    ],
    ids=["helped", "deaf", "noisy", "noisy and helped", "perfect", "hopeless"],
)
def test_a_pilot_tells_agents_apart(wins, advice, figures, capsys):
    found, calls = pilot(wins, "pilot=true")
    assert advice in capsys.readouterr().out and figures.items() <= found.items()
    assert calls == found["episodes"] <= (150 if found["noisy_tasks"] else 60)
    assert found["run_tokens"] == 10 * found["run_episodes"]
    assert not Path("out/bank.jsonl").exists()


def test_the_run_reuses_the_pilots_collection():
    def wins(hint, heat, _):
        return bool(heat)

    pilot(wins, "pilot=true")
    assert pilot(wins, "stop_after=bank")[1] == 2 * (20 - 12)
