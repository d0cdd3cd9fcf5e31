"""The commands, as a user meets them."""

import subprocess
import sys
from pathlib import Path

import pytest

from mempi_eval import cli as eval_cli
from mempi_train.commands import cli as train_cli

SMOKE = "train experiment=smoke"


def test_help_and_a_bad_value_need_no_torch():
    program = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    program += "from mempi_train.commands.cli import main; main()"
    for argument in ("--help", "algo.steps=-1"):
        done = subprocess.run([sys.executable, "-c", program, argument], capture_output=True, text=True, check=False)
        assert done.stdout.splitlines()[-1] == "False"


def test_an_option_may_come_from_a_variable_that_holds_any_text(monkeypatch):
    monkeypatch.setenv("PROMPT", "{hint}Do this, now: {task}")
    options = ["agent=tiny", "tokenizer=tiny", "memories=[none]", "max_tasks.test=1", "rollout.max_steps=1"]
    monkeypatch.setattr(sys, "argv", ["mempi-eval", *options, "output_dir=out", "agent.template=${oc.env:PROMPT}"])
    eval_cli.main()
    assert Path("out/results.json").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train algo.stepz=3", "algo.stepz"),
        ("train algo=gpro", "grpo_coupled"),
        ("train env.sise=3", "env.sise"),
        ("train +env.sise=3", "env has no option sise"),
        ("train algo.steps=many", "algo.steps"),
        ("train algo.learning_rate=nan", "algo.learning_rate must be at least 0"),
        ("train env.size=big", "env.size must be int"),
        ("train env.size=2", "env.size must be from 4"),
        ("train memories=[retreival]", "not 'retreival'"),
        ("train algo.on_policy=true algo.group_size=1", "algo.group_size must be at least 2"),
        ("train split=dev", "split must be one of"),
        ("train env=alfworld", "give a value for env.data_dir"),
        ("train env=alfworld env.data_dir=nowhere", "nowhere is not a folder"),
        ("train env=alfworld env.data_dir=.", "holds no ALFWorld games"),
        (f"{SMOKE} guide.model=./no/such/model", "cannot load the model './no/such/model'"),
        (f"{SMOKE} agent.model=./no/such/model", "cannot load the model './no/such/model'"),
        (f"{SMOKE} guide.model=google/flan-t5-base", "must be a causal language model"),
        (f"{SMOKE} guide.device=tpu", "'tpu' is not available"),
        (f"{SMOKE} guide.checkpoint=nowhere", "not a guide folder"),
        (f"{SMOKE} bank=nowhere.csv", "there is no file"),
        (f"{SMOKE} algo.reward._target_=no.such", "cannot import algo.reward._target_"),
        (f"{SMOKE} algo.reward.length_weight=high", "length_weight must be float"),
        (f"{SMOKE} memory.retrieval.k=0", "k must be above 0"),
        (f"{SMOKE} logs=nowhere", "there is no file or folder"),
        ("train agent=openai", "give a value for agent.base_url, agent.model"),
        ("train distributed.offload=true", "needs distributed=zero2"),
        ("train distributed.num_nodes=2", "several nodes need distributed.main_address"),
        ("train distributed.node_rank=1", "distributed.node_rank must be"),
        ("train env.workers=-1", "env.workers must be at least 0"),
        ("eval agent=idle env.python=no-such-python", "is not a program"),
        ("eval agent=idle env.workers=1 env.size=2", "env.size must be from 4"),
        ("eval agent=idle env=gym env.id=no_module:Env", "cannot import env.id"),
        ("eval agent=idle env=agentbench_os env.data_dir=.", "holds none of AgentBench's OS tasks"),
        ("eval agent=idle env=webarena", "make webarena"),
        ("eval agent=idle memories=[retrieval]", "a bank is needed"),
        ("eval agent=idle memories=[mempi]", "a guide is needed"),
        ("eval agent=idle memories=[reflexion]", "memory.reflexion: it needs a language model"),
        ("eval agent=tiny memories=[reflexion] memory.reflexion.window=[]", "window needs at least one value"),
        ("eval agent=idle compare.baselines=[nothing]", "each of compare.baselines"),
        ("eval agent=idle env=math env.data_dir=.", "holds none of MATH's or GSM8K's problems"),
        ("eval agent=idle run=nowhere", "not a folder"),
    ],
)
def test_bad_input_gives_one_message(command, message, monkeypatch, capsys):
    assert message in refusal(command, monkeypatch, capsys)
    assert not list(Path().glob("outputs/stages"))


def test_a_missing_extra_gives_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "textworld", None)
    assert "pip install -c constraints.txt -e '.[textworld]'" in refusal(
        "eval agent=idle env=textworld env.workers=0", monkeypatch, capsys
    )


@pytest.mark.usefixtures("alfworld_data")
def test_an_empty_split_is_named(monkeypatch, capsys):
    Path("games/valid_unseen").mkdir(parents=True)
    command = "eval agent=idle env=alfworld env.data_dir=games"
    assert "the test split of alfworld has no tasks" in refusal(command, monkeypatch, capsys)


def refusal(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit) as stop:
        {"train": train_cli, "eval": eval_cli}[sys.argv[0]].main()
    said = capsys.readouterr().err + str(stop.value.code)
    assert stop.value.code and "Traceback" not in said
    return said
