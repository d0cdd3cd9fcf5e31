"""An ablation changes only what its row in the docs says, on top of any experiment."""

import re
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import yaml
from helpers import config

from mempi_configs.schema import ALGORITHMS, AlgoConfig

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs/mempi_configs"
# Of the options that every algorithm has, those that the docs let another algorithm change.
WITH_ALGORITHM = {
    "paper": {"entropy_weight", "imitation_weight", "share_repeats", "reward.partial_credit"},
    "ppo": {"entropy_weight"},
}
ON_POLICY_DEFAULTS = {"algo.tasks_per_step", "algo.group_size", "algo.learning_rate", "algo.hindsight"}
SERVED_AGENT = ("env.data_dir=tasks", "agent.base_url=http://localhost/v1", "agent.model=m")
REQUIRED = {  # the options that an experiment leaves to its user
    "alfworld": ("env.data_dir=games",),
    "review_lengths": SERVED_AGENT,
    "paramagent": (*SERVED_AGENT, "hinter.model.base_url=http://localhost/v1", "hinter.model.model=m"),
}


def documented_ablations():
    table = (ROOT / "docs/method.md").read_text(encoding="utf-8").partition("## Ablations")[2].partition("###")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", table)
    return {name: dict(re.findall(r"`(\S+)=(\S+)`", settings)) for name, settings in rows}


def training_experiments():
    paths = sorted(CONFIGS.glob("experiment/*.yaml"))
    return [path.stem for path in paths if "# mempi-eval" not in path.read_text(encoding="utf-8")]


def flat(options, prefix=""):
    leaves = {}
    for name, value in options.items():
        leaves |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return leaves


def is_specific_to_algorithm(key):
    shared = {option.name for option in fields(AlgoConfig)} - {"advantage"}
    return key.startswith("algo.") and key.split(".")[1] not in shared


def check_ablations(*base_options):
    base_options = [*base_options, "output_dir=out"]
    base = config(*base_options)
    before = flat(asdict(base))
    for name, settings in documented_ablations().items():
        ablated = config(*base_options, f"ablation={name}")
        after = flat(asdict(ablated))
        algorithm = settings.pop("algo", None)
        assert type(ablated.algo) is ALGORITHMS.get(algorithm, type(base.algo)), name
        assert {key: after[key] for key in settings} == {key: yaml.safe_load(text) for key, text in settings.items()}
        changed = {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)} - set(settings)
        if algorithm:
            changed = {key for key in changed if not is_specific_to_algorithm(key)}
        if type(base.algo) is ALGORITHMS["grpo"]:
            changed -= {f"algo.{option}" for option in WITH_ALGORITHM.get(algorithm, ())}
        if base.algo.learns_from_table and not ablated.algo.learns_from_table:
            changed -= ON_POLICY_DEFAULTS
        assert not changed, name


def test_every_ablation_has_a_row():
    assert set(documented_ablations()) == {path.stem for path in CONFIGS.glob("ablation/*.yaml")}


@pytest.mark.parametrize("base", ["algo=grpo", "algo=paper", "experiment=paper_alfworld", "experiment=ablations"])
def test_an_ablation_changes_only_what_its_row_says(base):
    check_ablations(base)


@pytest.mark.variant
@pytest.mark.parametrize("experiment", training_experiments())
def test_so_it_is_on_top_of_every_experiment(experiment):
    check_ablations(f"experiment={experiment}", *REQUIRED.get(experiment, ()))


def test_ppo_keeps_the_papers_policy_gradient_for_the_decision():
    assert config("ablation=ppo").algo.fit_decision
    on_the_papers = config("experiment=paper_alfworld", "ablation=ppo").algo
    assert not (on_the_papers.fit_decision or on_the_papers.hindsight or on_the_papers.replayed_tasks)
    assert not config("ablation=ppo", "algo.gate=false").algo.gate
