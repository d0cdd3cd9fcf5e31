"""Whole runs on the doors world, where the guide must learn a password and when to keep it to itself."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import variant
from helpers import Doors, config, read_jsonl
from safetensors.torch import load_file

from mempi import Guide
from mempi_train.launching import run_training
from mempi_train.rl import validator
from mempi_train.rl.trainer import RlTrainer
from mempi_train.rl.validation import Validation

DOORS = [
    *("~env", "+env={_target_:helpers.Doors}", "~agent", "+agent={_target_:helpers.Parrot}"),
    *("guide=tiny", 'guide.prompt.template="{task}"', "guide.prompt.max_hint_tokens=3"),
    *("bank=hints.csv", "distill.epochs=20", "distill.learning_rate=5e-3", "memories=[none,distilled,mempi]"),
    *("algo.tasks_per_step=16", "algo.learning_rate=1e-3", "algo.entropy_weight=0.02", "algo.imitation_weight=0"),
]


@pytest.fixture(autouse=True)
def _mostly_wrong_bank():
    rows = [f"{task},{hint}" for task in Doors().task_ids("train") for hint in "xyy"]
    Path("hints.csv").write_text("\n".join(["task,hint", *rows]))


@pytest.mark.parametrize(
    "algo",
    [
        ["algo=grpo"],
        ["algo=grpo", "algo.decision=policy", "algo.steps=60"],
        ["algo=grpo", "algo.on_policy=true"],
        ["algo=ppo", "algo.group_size=4", "algo.fit_penalty=1"],
        ["algo=grpo_coupled"],
    ],
    ids=" ".join,
)
def test_both_heads_learn(algo):
    run_training(config(*DOORS, "algo.decision_learning_rate=2e-2", "algo.steps=30", *algo, "output_dir=run"))
    before, after = (Guide.from_pretrained(f"run/{name}") for name in ("distilled", "guide"))
    assert (before.advise("9 locked").text, before.advise("9 open").speak_probability) == ("y", 0.5)
    locked, unlocked = after.advise("9 locked"), after.advise("9 open")
    assert (locked.text, unlocked.text) == ("x", None)
    assert locked.speak_probability > 0.6 > 0.4 > unlocked.speak_probability
    results = json.loads(Path("run/results.json").read_text())["results"]
    assert {row["memory"]: row["success"] for row in results} == {"none": 0.5, "distilled": 0, "mempi": 1}


def test_with_frozen_hints_only_the_decision_head_learns():
    options = [option for option in DOORS if not option.startswith("algo.")]
    run_training(config(*options, "ablation=frozen_hints", "algo.steps=10", "output_dir=run", "memories=[]"))
    folders = "run/distilled", "run/checkpoints/step-000010"
    before, after = (load_file(f"{folder}/adapter_model.safetensors") for folder in folders)
    assert before.keys() == after.keys() and all(after[name].equal(tensor) for name, tensor in before.items())
    guide = Guide.from_pretrained(folders[1])
    assert guide.advise("9 locked").speak_probability > 0.6 > 0.4 > guide.advise("9 open").speak_probability


def test_a_new_process_gives_the_trainers_own_decisions_and_hints(monkeypatch):
    trained, reinforce = [], RlTrainer.train
    monkeypatch.setattr(RlTrainer, "train", lambda run, log: trained.append(run.guide) or reinforce(run, log))
    run_training(config(*DOORS, "algo.steps=10", "algo.validate_every=10", "output_dir=run", "memories=[]"))
    tasks = Doors().task_ids("all")
    expected = [trained[0].advise(task) for task in tasks]
    assert {each.text is None for each in expected} == {True, False}
    program = f"from mempi import Guide; g = Guide.from_pretrained('run/guide'); print([g.advise(t) for t in {tasks}])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(expected)


KILLED_AT_STEP_FIVE = """
import os, signal, sys
from helpers import config
from mempi.runtime.metrics import MetricsLog
from mempi_train.launching import run_training

def log(self, stage, step, values, working=MetricsLog.log):
    working(self, stage, step, values)
    if (stage, step) == ("reinforce", 5):
        os.kill(os.getpid(), signal.SIGKILL)

MetricsLog.log = log
run_training(config(*sys.argv[1:]))
"""


@pytest.mark.parametrize("algo", ["algo=grpo", variant("algo=ppo")])
def test_killed_and_resumed_equals_uninterrupted(algo, monkeypatch):
    options = [*DOORS, algo, "algo.steps=7", "algo.save_every=3", "algo.validate_every=2", "memories=[]"]
    options += ["algo.kl_weight=0.05", "algo.tasks_per_step=6"]
    run_training(config(*options, "output_dir=whole"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP_FIVE, *options, "output_dir=cut"], check=False)
    assert killed.returncode == -signal.SIGKILL
    run_training(config(*options, "output_dir=cut"))

    def outcome(run):
        tensors = load_file(f"{run}/checkpoints/step-000007/trainer.safetensors")
        metrics = [
            {**row, "seconds": 0, "episodes_wanted": 0, "episodes_reused": 0}
            for row in read_jsonl(f"{run}/metrics.jsonl")
        ]
        return {name: tensor.tolist() for name, tensor in tensors.items()}, metrics

    assert outcome("cut") == outcome("whole")


def test_the_best_checkpoint_is_exported_not_the_last(monkeypatch):
    scripted = iter(
        [Validation(0.5, 0.1, 0, 0, 0, 0), Validation(0.7, 0.9, 0, 0, 0, 0), Validation(0.2, 0.4, 0, 0, 0, 0)]
    )
    monkeypatch.setattr(validator, "at_best_threshold", lambda *_: next(scripted))
    run_training(
        config(*DOORS, "algo.steps=4", "algo.validate_every=2", "algo.save_every=1", "output_dir=run", "memories=[]")
    )
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [f"step-00000{n}" for n in (2, 3, 4)]
    assert Guide.from_pretrained("run/guide").threshold == 0.7
