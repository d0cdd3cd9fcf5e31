import json
import os
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from conftest import need_module
from helpers import config, evaluated, read_jsonl

from mempi import Guide, MempiError
from mempi.errors import BrokenTaskError
from mempi_envs.base import hash_splits
from mempi_envs.terminal.bubblewrap import Bubblewrap
from mempi_envs.terminal.docker import Docker
from mempi_envs.terminal.harbor.suite import Harbor
from mempi_envs.terminal.sandbox import SandboxError
from mempi_train.launching import run_training

pytestmark = pytest.mark.usefixtures("sandbox")

SOLVE = "awk -F, '{ kilos += $2 } END { print kilos }' parcels.csv >total.txt"
TASK = {
    "instruction.md": "<!-- a canary for crawlers -->\n\nWrite the sum of the weights in parcels.csv to total.txt.\n",
    "task.toml": 'schema_version = "1.4"\n[metadata]\ncategory = "sums"\n',
    "environment/Dockerfile": "FROM ubuntu:24.04\nWORKDIR /app\nCOPY parcels.csv .\n",
    "environment/parcels.csv": "lamp,3\nrug,39\n",
    "solution/solve.sh": f"#!/bin/bash\n# a canary\n{SOLVE}\n",
    "tests/test.sh": "#!/bin/bash\ncmp total.txt /tests/expected\necho $(($? == 0)) >/logs/verifier/reward.txt\n",
    "tests/expected": "42\n",
}


@pytest.fixture(autouse=True)
def _extra():
    need_module("dockerfile_parse")


def write(changes=(), name="parcels"):
    """The task, with those files changed, or left out where their text is None."""
    for file, text in (TASK | dict(changes)).items():
        if text is not None:
            path = Path("tasks", name, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def play(*actions, **options):
    """What each action showed, then the reward and the info. With no actions, the reference plays."""
    suite = Harbor("tasks", **options)
    with closing(suite.make_env()) as env:
        env.reset()
        steps = [env.step(action) for action in actions or suite.solution("parcels")]
    return [step[0]["text"] for step in steps], steps[-1][1], steps[-1][4]


def test_a_smoke_guide_trains_on_tasks_that_the_reference_solves_and_idling_does_not():
    for names in hash_splits(f"parcels-{number}" for number in range(30)).values():
        write(name=names[0])
    write({"task.toml": "[environment]\ngpus = 1"}, "on-a-gpu")
    common = ["env=harbor", "env.data_dir=tasks", "env.max_steps=2", "stage_dir=stages"]
    for agent, success in (("reference", 1), ("idle", 0)):
        results = evaluated(*common, "split=all", f"agent={agent}", f"env.workers={success}", "memories=[none]")
        assert [(row["tasks"], row["success"], row["faults"]) for row in results["results"]] == [(3, success, 0)]
        assert "accelerator" in results["left_out"]["on-a-gpu"]
        shutil.rmtree("out")
    quick = ["env.workers=0", "algo.steps=1", "algo.tasks_per_step=1", "memories=[none,mempi]"]
    run_training(config("experiment=smoke", *common, *quick, "collect.source=reference", "output_dir=run"))
    (entry,) = read_jsonl("run/bank.jsonl")
    assert entry["task"] == "Write the sum of the weights in parcels.csv to total.txt." and entry["hint"] == SOLVE
    assert isinstance(Guide.from_pretrained("run/guide"), Guide)
    assert [row["faults"] for row in json.loads(Path("run/results.json").read_text())["results"]] == [0, 0]


def test_the_agent_sees_neither_the_tests_nor_the_solution():
    write({"environment/Dockerfile": "FROM debian\nWORKDIR /app\nCOPY . ."})
    Path("tasks/parcels/environment/peek").symlink_to("../tests/expected")
    search = "find / -xdev -name expected -o -name solve.sh -o -name test.sh -o -name parcels.csv"
    shown, reward, info = play(search, "cat peek", f"ls {Path.cwd()}/tasks", "finish")
    assert shown[0] == "/app/parcels.csv" and all("No such file" in text for text in shown[1:3])
    assert (reward, info["feedback"]) == (0, "the tests gave a reward of 0")


def test_tasks_in_a_folder_that_the_sandbox_shows_are_refused():
    write()
    Path("system/usr/share").mkdir(parents=True)
    Path("tasks").rename("system/usr/share/tasks")
    with pytest.raises(MempiError, match="could read the tests"):
        Harbor("system/usr/share/tasks", sandbox=Bubblewrap(system="system"))


def test_only_the_tests_own_reward_counts_wherever_the_agent_went():
    write()
    assert play("""echo '{"reward": 1}' >/logs/verifier/reward.json""", "finish")[1] == 0
    assert play(SOLVE, "cd /tmp; export PATH=/nowhere", max_steps=2)[2]["success"]


def test_a_dockerfile_on_a_stock_image_is_replayed():
    dockerfile = """ARG VERSION=3.13
FROM python:${VERSION}-slim AS only
ARG BUILD=early
ENV HOME_PORT="old town" \\
    PATH=/tools:$PATH
WORKDIR /srv
WORKDIR app
COPY *.csv data/
COPY ["parcels.csv", "/renamed.csv"]
COPY tools /tools
# a comment
RUN apt-get update && apt-get install -y bash \\
  && echo "$BUILD" >built
CMD ["sleep", "infinity"]
"""
    settings = '[environment.env]\nSHIP = "${HOME:-none}"\n[verifier.env]\nSECRET = "1"'
    tool = "#!/usr/bin/env python\nprint('tool')" + "#" * 300_000
    files = {"environment/tools/tool": tool, "tests/test.sh": "echo $SECRET >/logs/verifier/reward.txt"}
    write({"environment/Dockerfile": dockerfile, "task.toml": settings, **files})
    Path("tasks/parcels/environment/tools/tool").chmod(0o755)
    Path("tasks/parcels/environment/parcels.csv").chmod(0o444)
    look = 'echo "$PWD|$HOME_PORT|$SHIP|$BUILD$SECRET|$(cat built)|$(tool)"; echo >>/renamed.csv && ls data'
    shown, reward, _ = play(look, "finish")
    assert (shown[0], reward) == ("/srv/app|old town|none||early|tool\nparcels.csv", 1)


def test_without_a_dockerfile_the_environments_files_go_to_the_working_folder():
    write({"environment/Dockerfile": None, "task.toml": '[environment]\ndocker_image = "ubuntu"\nworkdir = "/work"'})
    assert play("pwd", SOLVE, "finish")[:2] == (["/work", "(no output)", "You are done."], 1)


def test_a_solution_of_several_files_runs_from_its_folder():
    script = '#!/bin/bash\necho $(($(cat "$(dirname "$0")/part") + REST)) >total.txt'
    write({"solution/solve.sh": script, "solution/part": "40", "task.toml": '[solution.env]\nREST = "2"'})
    assert play()[1] == 1


@pytest.mark.parametrize(
    ("file", "text", "options", "expected"),
    [
        ("reward.txt", "0.25", {}, 0.25),
        ("reward.json", '{"accuracy": 1}', {}, 1),
        ("reward.json", '{"speed": 0, "accuracy": 1}', {"reward": "accuracy"}, 1),
        ("reward.json", '{"speed": 0, "accuracy": 1}', {}, "set env.reward to one of speed, accuracy"),
        ("reward.txt", "nan", {}, "not a reward"),
        ("reward.json", "{}", {}, "not a reward"),
        ("elsewhere", "1", {}, "wrote no reward: oops"),
    ],
)
def test_rewards(file, text, options, expected):
    write({"tests/test.sh": f"echo oops; echo {shlex.quote(text)} >/logs/verifier/{file}"})
    if isinstance(expected, str):
        with pytest.raises(BrokenTaskError, match=expected):
            play("finish", **options)
    else:
        _, reward, info = play("finish", **options)
        assert (reward, info["success"]) == (expected, expected == 1)


def test_tests_that_run_out_of_time_are_a_fault():
    write({"tests/test.sh": "echo 0 >/logs/verifier/reward.txt; sleep 99", "task.toml": "verifier.timeout_sec = 0.2"})
    with pytest.raises(SandboxError, match="out of time"):
        play("finish")


@pytest.mark.parametrize(
    ("file", "text", "why"),
    [
        ("environment/Dockerfile", "FROM node:22", "docker, for the image node:22"),
        ("environment/Dockerfile", "FROM ubuntu\nENTRYPOINT ./serve", "docker, for `ENTRYPOINT"),
        ("environment/Dockerfile", "FROM ubuntu\nRUN cat <<END >a\nb\nEND", "docker, for `RUN cat"),
        ("environment/Dockerfile", "FROM ubuntu\nCOPY ../tests /tests", "not in environment/"),
        ("environment/Dockerfile", "FROM ubuntu\nRUN apt-get install -y no-such-package", "set-up failed"),
        ("environment/.dockerignore", "parcels.csv", "docker, for its .dockerignore"),
        ("environment/docker-compose.yaml", "services: {}", "Docker Compose"),
        ("task.toml", '[[steps]]\nname = "one"', "several steps"),
        ("task.toml", 'agent.user = "kai"', "other than root"),
        ("task.toml", 'verifier.environment_mode = "separate"', "separate container"),
        ("task.toml", 'verifier.env.KEY = "${HOME}"', r"the host's \$HOME"),
    ],
)
def test_a_task_that_cannot_be_played_as_written_says_why(file, text, why):
    write({file: text})
    with pytest.raises(BrokenTaskError, match=why):
        play("finish")


def test_a_link_does_not_bring_in_a_file_from_outside_the_task():
    write()
    Path("mine").write_text("private")
    Path("tasks/parcels/tests/link").symlink_to(Path("mine").absolute())
    with pytest.raises(BrokenTaskError, match="tests/link is a link"):
        play("finish")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.toml": "[verifier"}, "task.toml: .*at end of document"),
        ({"task.toml": 'verifier.timeout_sec = "long"'}, "verifier.timeout_sec cannot be 'long'"),
        ({"task.toml": "environment = 3"}, "environment cannot be 3"),
        ({"task.toml": None, "task.yaml": ""}, "harbor task migrate"),
        ({"tests/test.sh": None}, "has no tests/test.sh"),
        ({"instruction.md": "\n"}, "instruction.md is empty"),
        ({"environment/Dockerfile": None}, "neither environment/Dockerfile nor"),
    ],
)
def test_a_bad_task_folder_is_named(changes, message):
    write(changes)
    with pytest.raises(MempiError, match=message):
        Harbor("tasks")


@pytest.mark.parametrize(
    ("settings", "allowed", "online"),
    [("", False, False), ("", True, True), ('agent.network_mode = "no-network"', True, False)],
)
def test_what_docker_is_asked_for(settings, allowed, online, monkeypatch):
    """The docker command is a stand-in. It notes its arguments, and its container is a bubblewrap sandbox."""
    container = shlex.join(["bwrap", *Bubblewrap()._arguments()])
    Path("docker").write_text(
        f'#!/bin/sh\necho "$@" >>calls\ncase $1 in image) echo "|/app";; run) exec {container};; esac'
    )
    Path("docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    write({"task.toml": settings})
    shown, reward, _ = play("pwd; echo 42 >total.txt", "finish", sandbox=Docker(), network=allowed)
    assert (shown[0], reward) == ("/app", 1)
    built, _, started, removed = (line.split() for line in Path("calls").read_text().splitlines())
    assert built[-1] == str(Path("tasks/parcels/environment").resolve()) and removed[0] == "rm"
    assert f"--tag={started[-3]}" in built and ("--network=none" not in started) == online
    assert not any(word.startswith(("-v", "--volume", "--mount", "--env=PATH")) for word in started)


def test_without_an_engine_docker_is_refused(monkeypatch):
    write()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MempiError, match="docker command is not installed"):
        Harbor("tasks", sandbox=Docker()).check()
