import os
import shlex
import shutil
import socket
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from mempi import MempiError
from mempi_envs.terminal.bubblewrap import Bubblewrap
from mempi_envs.terminal.docker import Docker
from mempi_envs.terminal.sandbox import SandboxError
from mempi_envs.terminal.shell_env import Script, ShellSuite, ShellTask

pytestmark = pytest.mark.usefixtures("sandbox")


def open_env(task=None, **limits):
    env = ShellSuite({"t": task or ShellTask("goal", pattern="^yes$")}, Bubblewrap(**limits), max_steps=20).make_env()
    env.reset(options={"task_id": "t"})
    return closing(env)


def run(env, command):
    return env.step(command)[0]["text"]


def test_the_hosts_files_and_variables_are_out_of_reach(monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "swordfish")
    folder = Path(f"/tmp/mempi-test-{os.getpid()}")  # open to every user, so that only the sandbox stands in the way
    folder.mkdir()
    try:
        folder.chmod(0o777)
        (folder / "file").write_text("swordfish")
        (folder / "file").chmod(0o666)
        with open_env() as env:
            assert "No such file" in run(env, f"cat {folder}/file")
            assert "swordfish" not in run(env, f"env; cat /proc/*/environ /proc/*/root{folder}/file")
            assert run(env, f"mkdir -p {folder}; echo changed | tee {folder}/file {folder}/new") == "changed"
            assert "Read-only" in run(env, "touch /usr/bin/mempi-test")
        assert [path.read_text() for path in folder.iterdir()] == ["swordfish"]
    finally:
        shutil.rmtree(folder)


def test_where_programs_may_be_added_the_systems_own_stay_read_only():
    with open_env(open_to_programs=True) as env:
        assert run(env, "touch /usr/bin/mempi-test && echo added") == "added"
        assert "Read-only" in run(env, "touch /usr/.bin/mempi-test")
        assert run(env, "touch /usr/bin/ls /var/lib/dpkg/status").count("cannot touch") == 2
    assert not Path("/usr/bin/mempi-test").exists()


def test_the_hosts_loopback_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as listener, open_env() as env:
        listener.setblocking(False)
        assert "refused" in run(env, f"echo hello >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}")
        with pytest.raises(BlockingIOError):
            listener.accept()
        socket.create_connection(listener.getsockname()).close()
        listener.accept()[0].close()


@pytest.mark.parametrize("ending", ["finish", "reset"])
def test_nothing_outlives_the_episode(ending):
    def sleepers():
        return [
            each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", f"{os.getpid()}.5"]
        ]

    with open_env() as env:
        run(env, f"touch /left; setsid nohup sleep {os.getpid()}.5 >/dev/null 2>&1 & sleep 0.3")
        started = sleepers()
        env.step("finish") if ending == "finish" else env.reset(options={"task_id": "t"})
        deadline = time.monotonic() + 10
        while sleepers() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert started and not sleepers()
        env.reset(options={"task_id": "t"})
        assert "No such file" in run(env, "ls /left")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("echo before; sleep 99", "before\n[stopped: out of time]"),
        ("yes", "y\n[the rest of the output is cut]\n[stopped: out of time]"),
        ("head -c 20M /dev/zero >/tmp/big; s=$?; rm /tmp/big; exit $s", "No space left"),
        ("head -c 1M /dev/zero >/dev/big", "Read-only"),
        ("dd if=/dev/zero of=/dev/null bs=300M count=1", "memory exhausted"),
        ("for i in $(seq 40); do sleep 9 & done", "Resource temporarily unavailable"),
        ("ulimit -u 9999", "not permitted"),
        ("echo 'unclosed", "unexpected EOF"),
        ("printf '\\377\\0'; read line; exit 3", "[exit status 3]"),
    ],
)
def test_limits_hold_and_the_shell_goes_on(command, shown):
    with open_env(command_seconds=2, disk_mib=8, memory_mib=200, processes=20, output_chars=200) as env:
        seen, _, _, _, info = env.step(command)
        assert shown in seen["text"] and info["error"] and len(seen["text"]) < 300
        assert run(env, "echo alive").endswith("alive")


def test_the_shell_keeps_its_state_and_pretends_to_users():
    with open_env(ShellTask("goal", start="cd /opt; name=jo", pattern="x")) as env:
        run(env, "greet() { echo hi $name $LEVEL $PWD; }; export LEVEL=2; useradd -m jo; touch f; chown jo f")
        assert run(env, "greet; sudo stat -c %U f") == "hi jo 2 /opt\njo"


def test_an_answer_is_an_argument_and_never_code():
    answer = "'; touch /ran; '$(touch /ran)"
    with open_env(ShellTask("goal", checks=(Script(f'[ ! -e /ran ] && [ "$1" = {shlex.quote(answer)} ]'),))) as env:
        assert env.step(f"answer: {answer}")[4]["success"]


@pytest.mark.parametrize("reader", ["string", "integer", "size"])
def test_nothing_does_not_match_nothing(reader):
    with open_env(ShellTask("goal", checks=(Script("true"), reader))) as env:
        info = env.step("answer:")[4]
        assert not info["success"] and "printed no" in info["feedback"]


def test_a_sandbox_that_dies_raises_instead_of_failing_the_episode():
    with open_env() as env, pytest.raises(SandboxError):
        env._shell._process.kill()
        for _ in range(15):
            run(env, "sleep 0.1")


@pytest.mark.parametrize("kind", [Bubblewrap, Docker])
def test_without_a_sandbox_it_refuses(kind, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MempiError, match="sandbox"):
        kind().check()


def test_a_container_is_closed_off_and_removed(monkeypatch):
    """The docker command is a stand-in that notes its arguments and fails, as without an engine."""
    Path("docker").write_text('#!/bin/sh\necho "$@" >>calls; echo "Cannot connect to the Docker daemon" >&2; exit 1')
    Path("docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(MempiError, match="Cannot connect"):
        Docker(memory_mib=64).check()
    started, removed = (line.split() for line in Path("calls").read_text().splitlines())
    assert {"--network=none", "--cap-drop=ALL", "--memory=64m", "--pids-limit=128", f"--name={removed[-1]}"} <= set(
        started
    )
    assert not any(word.startswith(("-v", "--volume", "--mount")) for word in started)
    assert {"--env=HTTPS_PROXY=", "--env=https_proxy="} <= set(started) and "--volumes" in removed


def test_unread_output_does_not_hold_up_a_containers_check(monkeypatch):
    """The stand-in runs nothing. Like the client, it delivers a job's earlier output before the check's."""
    Path("docker").write_text(
        '#!/bin/sh\n[ "$1" = run ] && while read -r word _ marker _ pipe; do case "$word $pipe" in\n'
        '"printf >&4") printf %s000 "$marker" >&2;;\n'
        '"printf >&3") printf %300000s "" >&2; printf yes%s000 "$marker";;\n'
        "esac; done"
    )
    Path("docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with closing(Docker(command_seconds=1).start()) as shell:
        assert shell.run(["true"], checking=True).output == "yes"


def test_a_check_that_runs_out_of_time_raises_instead_of_failing_the_episode():
    with (
        open_env(ShellTask("goal", checks=(Script("sleep 99"),)), command_seconds=1) as env,
        pytest.raises(SandboxError),
    ):
        env.step("finish")
