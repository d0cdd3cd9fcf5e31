"""Follows each tutorial from top to bottom, with tiny models in place of real ones."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import need_module
from helpers import config
from hydra.core.global_hydra import GlobalHydra
from test_serving import serving

from mempi_train.commands import cli

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
COMMANDS = {"mempi-train": cli.main, "mempi-export": cli.export_main, "mempi-feedback": cli.feedback_main}


def blocks(name):
    return re.findall(r"```(python|sh)\n(.*?)```", (TUTORIALS / f"{name}.md").read_text(), re.DOTALL)


def data_files(name):
    return re.findall(r"`([\w/.]+)`:\n\n```(?:csv|yaml)\n(.*?)```", (TUTORIALS / f"{name}.md").read_text(), re.DOTALL)


def commands(code):
    return [shlex.split(line) for line in code.replace("\\\n", "").splitlines()]


@pytest.fixture
def follow(monkeypatch, capsys):
    """mempi's commands run in this process, which has imported torch already."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("mempi_configs.command.own_process", lambda: None)

    def follow(name, *tiny):
        for_tiny_models = {"mempi-train": tiny, "mempi-export": ["min_agreement=0"]}
        url = "http://localhost:8400"
        for path, content in data_files(name):
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_text(content)
        with ExitStack() as servers:
            for language, code in blocks(name):
                if language == "python":
                    Path(code.split()[1]).write_text(code.replace("http://localhost:8400", url))
                    continue
                for program, *words in commands(code):
                    if program == "mempi-serve":
                        url = servers.enter_context(serving(*words))
                    elif program == "python":
                        runpy.run_path(*words, run_name="__main__")
                    elif program in COMMANDS:
                        monkeypatch.setattr(sys, "argv", [program, *words, *for_tiny_models.get(program, ())])
                        GlobalHydra.instance().clear()
                        COMMANDS[program]()
                    else:
                        subprocess.run([program, *words], check=True)
        return capsys.readouterr().out

    return follow


def test_your_own_agent(follow):
    need_module("gguf")
    tiny = "guide=tiny", "distill.epochs=1", "memories=[none,distilled,mempi]", "guide.prompt.max_hint_tokens=48"
    said = follow("own-agent", *tiny, "algo.tasks_per_step=2", "algo.group_size=2")
    assert "Verdict" in said and re.search(r"effect on the mean score.*\[", said) and "on the gate's records" in said
    assert "decides as the guide does" in said and Path("shop-gguf/guide.gguf").exists()


def test_a_new_algorithm(follow):
    said = follow("algorithm")
    (sweep,) = Path("outputs/sweeps").glob("*/results.json")
    rloo = {row["memory"]: row["success"] for row in json.loads(sweep.read_text())["results"] if "Rloo" in row["suite"]}
    assert rloo["mempi"] > rloo["distilled"] + 0.2
    assert "rloo.Rloo" in said.rpartition("Verdict")[2]


def test_the_clusters_commands_compose(monkeypatch):
    """Only the dry run's, the launcher's and the ranks' own tests can run them."""
    need_module("submitit")
    for variable in ("OPENAI_BASE_URL", "MEMPI_AGENT_MODEL", "ALFWORLD_DATA"):
        monkeypatch.setenv(variable, "x")
    lines = [words for _, code in blocks("cluster") for words in commands(code) if words[0].startswith("mempi-")]
    for program, *words in lines:
        options = [word.replace("seed=0,1,2", "seed=0") for word in words if word != "--multirun"]
        config(*options, name=program.removeprefix("mempi-"))
    assert len(lines) == 5
