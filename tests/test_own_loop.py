"""An agent with a loop of its own, as a function or a command, through `train`, `evaluate` and the commands."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas
import pytest
from conftest import variant
from helpers import config, read_jsonl
from own_loop_helpers import TASKS, TINY, bare
from safetensors.torch import load_file

from mempi import MempiError, RolloutResult, Task
from mempi.rollout.own_loop.task_list import TaskList
from mempi.runtime.process import LOGGERS
from mempi.types import Step
from mempi_configs.fingerprints import sources_of
from mempi_eval import evaluate
from mempi_train import train

BIN = Path(sys.executable).parent
SMOKE = ["experiment=smoke", "memories=[none,retrieval,mempi_forced]"]


def door(task, hint, temperature):
    """Finds the key by exploring, or by a hint."""
    said = "x" if temperature or hint == "x" else "<b>no</b>"
    messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": said}]
    return RolloutResult(said == task.data["key"], messages=messages, tokens=7)


async def async_door(task, hint, temperature):
    await asyncio.sleep(0)
    return door(task, hint, temperature)


@pytest.mark.parametrize("run", [door, async_door, lambda task, hint, temperature: async_door(task, hint, temperature)])
def test_every_stage_runs_through_a_function(run):
    trained = train(run, TASKS, output_dir="out", overrides=SMOKE)
    assert list(trained.results) == ["none", "retrieval", "mempi_forced"]
    assert (trained.results["none"]["success"], trained.results["retrieval"]["success"]) == (0, 1)
    assert trained.results["none"]["agent_tokens"] == 7
    assert {row["hint"] for row in read_jsonl("out/bank.jsonl")} == {"x"}
    assert [row["step"] for row in read_jsonl("out/metrics.jsonl") if row["stage"] == "reinforce"] == [1, 2]
    assert trained.guide.advise(task="Open door 9.").speak_probability is not None
    assert [path.name for path in Path().iterdir()] == ["out"]
    report = Path("out/report.html").read_text()
    assert '["assistant", "\\u003cb\\u003eno' in report and '"tokens": 7' in report


def test_every_memory_that_only_advises_plays_and_the_others_are_named():
    options = ["experiment=smoke", "memories=[all]", "llm=local", "llm.name=tiny"]
    trained = train(door, TASKS, output_dir="out", overrides=options)
    notes = json.loads(Path("out/results.json").read_text())["notes"]
    left_out = {note.split()[2] for note in notes if note.startswith("Left out") and "own loop" in note}
    assert left_out == {"memory.peam:", "memory.self_critique:"}
    assert {"memrl", "reflexion", "parammem", "memory_r1", "memory_tool", "consolidating"} <= set(trained.results)


@pytest.mark.parametrize(
    "option",
    [
        "memories=[peam]",
        "agent=idle",
        "agent@eval_agent=idle",
        "+env@mix.more=errands",
        "rollout.ask_every=2",
        "rollout.ask_after_error=true",
        "rollout.max_steps=3",
        "collect.source=reference",
    ],
)
def test_what_needs_the_turns_is_refused_before_anything_runs(option):
    with pytest.raises(MempiError, match="runs its own loop"):
        train(lambda task, hint: pytest.fail("it ran"), TASKS, output_dir="out", overrides=["experiment=smoke", option])
    assert not Path("out").exists()


def test_a_goal_that_is_too_long_for_the_guide_is_refused_before_anything_runs():
    tasks = {**TASKS, "test": ["word " * 3000]}
    with pytest.raises(MempiError, match=r"Raise guide\.prompt\.max_prompt_tokens"):
        train(lambda task, hint: pytest.fail("it ran"), tasks, output_dir="out", overrides=SMOKE)


def test_no_memory_and_no_file_sees_a_tasks_data():
    class Spy:
        def advise(self, contexts):
            seen.extend(contexts)
            return [type("Silent", (), {"text": None})] * len(contexts)

    seen = []
    tasks = {"test": [Task("a", "Go.", observation="A hall.", data="swordfish")]}
    run = lambda task, hint: task.data == "swordfish"  # noqa: E731
    assert evaluate(run, tasks, output_dir="out", overrides=TINY, memories={"spy": Spy()}).results["spy"]["success"]
    assert [(each.task.data, each.observation) for each in seen] == [(None, "A hall.")]
    assert not any("swordfish" in path.read_text() for path in Path("out").glob("*.*"))


def test_an_agent_that_never_succeeds_is_told_its_options_and_pays_once():
    calls = []

    def run(task, hint):
        calls.append(task.id)
        return RolloutResult(0.5, messages=[{"role": "assistant", "content": "half"}])

    with pytest.raises(MempiError, match=r"(?s)never succeeded alone \(its best score was 0.5\).*hinter=.*bank="):
        train(run, TASKS, output_dir="out", overrides=SMOKE)
    paid = len(calls)
    train(run, TASKS, output_dir="out", overrides=[*SMOKE, "hinter.partial=true", "stop_after=bank"])
    assert len(calls) == paid == 16 and {row["hint"] for row in read_jsonl("out/bank.jsonl")} == {"half"}


def test_a_bare_score_needs_a_bank_or_no_stage_one():
    calls = []

    def run(task, hint):
        calls.append(task.id)
        return float(bool(hint))

    with pytest.raises(MempiError, match="no messages") as refusal:
        train(run, TASKS, output_dir="out", overrides=SMOKE)
    assert len(calls) == 4
    advised = "distill.enabled=false algo.imitation_weight=0 memories=[none,mempi]"
    assert advised in str(refusal.value)
    assert train(run, TASKS, output_dir="out", overrides=[*SMOKE, *advised.split()]).results["none"]["success"] == 0


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: time.sleep(5), lambda: float("nan"), sys.exit])
def test_a_fault_is_retried_and_never_scored(fault):
    tries = []

    def run(task, hint):
        tries.append(task.id)
        always = task.id == "test0"
        return fault() if always or (task.id == "test1" and tries.count(task.id) == 1) else True

    row = bare(run, "env.timeout=0.5", "rollout.retries=1")
    assert (row["tasks"], row["success"], row["faults"], len(tries)) == (3, 1, 1, 6)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "expected a RolloutResult"),
        ("1", "expected a RolloutResult"),
        (87, "env.success_score"),
        ({"score": 1, "sucess": True}, "no field sucess"),
        (RolloutResult(0, success="False"), "success must be true or false"),
        (RolloutResult(1, messages=["hello"]), "OpenAI's chat format"),
    ],
)
def test_a_result_that_cannot_be_read_stops_the_run(returned, message):
    with pytest.raises(MempiError, match=message):
        bare(lambda task, hint: returned)


def test_the_spending_cap_counts_reported_tokens():
    with pytest.raises(MempiError, match="spending cap"):
        bare(door, "spending.max_tokens=10", "env.concurrency=1")
    bare(door, "spending.max_tokens=100", "env.concurrency=1")
    assert json.loads(Path("out/usage.json").read_text())["requests"] == 4


@pytest.mark.parametrize("stop_at", [variant(3), 14, variant(25)])  # in collection, in Stage 2, and in the comparison
def test_an_interrupted_run_resumes_to_the_same_guide(stop_at):
    def outcome(folder):
        def run(task, hint, temperature):
            calls.append(1)
            if len(calls) == stop_at:
                raise KeyboardInterrupt
            return door(task, hint, temperature)

        trained = train(run, TASKS, output_dir=folder, overrides=[*SMOKE, "env.concurrency=0", "algo.save_every=1"])
        state = load_file(trained.folder / "checkpoints/step-000002/trainer.safetensors")
        return {name: each.tolist() for name, each in state.items()}, read_jsonl(trained.folder / "episodes.jsonl")

    calls = []
    with pytest.raises(KeyboardInterrupt):
        outcome("cut")
    assert outcome("cut") == outcome("whole")


def test_another_function_or_other_tasks_do_not_pass_for_the_run_in_the_folder():
    def with_key(key):
        return lambda task, hint: RolloutResult(1, messages=[{"role": "assistant", "content": key}])

    def hints(run, tasks=TASKS, *more, **where):
        folder = train(run, tasks, overrides=[*SMOKE, "stop_after=bank", *more], **where).folder
        return {row["hint"] for row in read_jsonl(folder / "bank.jsonl")}

    assert hints(with_key("a"), output_dir="out") == hints(with_key("a"), output_dir="out") == {"a"}
    with pytest.raises(MempiError, match=r"env\.run changed"):
        hints(with_key("b"), output_dir="out")
    with pytest.raises(MempiError, match=r"env\.tasks changed"):
        hints(with_key("a"), {**TASKS, "test": ["Another."]}, output_dir="out")
    assert hints(with_key("b"), TASKS, "keep_work=true", output_dir="out") == {"a"}
    assert (hints(with_key("c")), hints(with_key("d"))) == ({"c"}, {"d"})


def test_two_calls_leave_the_process_as_it_was(monkeypatch, capsys):
    def state():
        loggers = [logging.getLogger(name) for name in ("", *LOGGERS)]
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        return [(list(each.handlers), each.level, each.propagate) for each in loggers], handlers, list(sys.argv)

    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    for name in LOGGERS:
        monkeypatch.setattr(logging.getLogger(name), "level", logging.NOTSET)
    monkeypatch.setattr(sys, "argv", ["script.py", "--local_rank=0", "algo.steps=many"])
    before = state()
    for folder in ("first", "second"):
        train(door, TASKS, output_dir=folder, overrides=SMOKE)
        assert evaluate(door, TASKS, output_dir="out", overrides=[*TINY, f"run={folder}", "memories=[mempi]"]).results
    assert state() == before and capsys.readouterr().err.count("Stage 2: 2 steps") == 2


def test_a_closure_from_main_reaches_a_second_rank():
    program = """
import os
from pathlib import Path
from mempi import RolloutResult
from mempi_train import train

def agent(word):
    def run(task, hint):
        Path(f"played-by-{os.getpid()}").touch()
        return RolloutResult(1, messages=[{"role": "assistant", "content": word}])
    return run

options = ["experiment=smoke", "memories=[none,mempi]", "distributed=ddp", "distributed.num_processes=2"]
print(train(agent("x"), [f"task {n}" for n in range(30)], output_dir="out", overrides=options).results["none"]["tasks"])
"""
    said = subprocess.check_output(
        [sys.executable, "-c", program], text=True, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    assert said.splitlines()[-1] == "4" and len(list(Path().glob("played-by-*"))) == 2
    assert all(row["messages"] for row in read_jsonl("out/episodes.jsonl"))


def write_tasks():
    rows = [{"id": n, "goal": f"Say {n}.", "answer": str(n % 2)} for n in range(30)]
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_a_command_in_another_language_trains_a_guide():
    write_tasks()
    Path("agent.sh").write_text(
        """echo thinking
        case "$(cat)" in *'"answer": "1"'*) score=1;; *) score=0;; esac
        echo '{"score": '$score', "tokens": 5, "messages": [{"role": "assistant", "content": "one"}]}'"""
    )
    options = [
        "env=command",
        "env.command=sh agent.sh",
        "env.tasks=tasks.jsonl",
        "output_dir=out",
        "max_tasks.test=null",
    ]
    subprocess.run([BIN / "mempi-train", *SMOKE, *options], check=True)
    played = read_jsonl("out/episodes.jsonl")
    assert all(row["score"] == int(row["task"]["id"]) % 2 for row in played) and {row["score"] for row in played} == {
        0,
        1,
    }
    assert {row["hint"] for row in read_jsonl("out/bank.jsonl")} == {"one"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sh -c 'echo oops >&2; exit 3'", "exit status 3; it last said: oops"),
        ("echo hi", "not JSON"),
        ("sleep 60", "no result"),
    ],
)
def test_a_command_that_fails_is_a_fault(command, message):
    options = [*TINY, "env=command", f'env.command="{command}"', "env.timeout=2", "rollout.retries=0"]
    with pytest.raises(MempiError, match=f"too many faults.*{message}"):
        evaluate(tasks={"test": list("abcdef")}, output_dir="out", overrides=options)


@pytest.mark.parametrize(
    ("code", "option", "line"),
    [
        ("def run(task, hint):\n    return {}['oops']", "seed=0", 2),
        ("import json\n\njson.loads('oops')", "seed=0", 3),
        ("run = lambda t, h: 1\nclass M:\n    def advise(self, c):\n        c.oops", "+memory.none._target_=mine.M", 4),
    ],
)
def test_an_error_in_the_users_code_shows_their_file_and_line(code, option, line):
    write_tasks()
    Path("mine.py").write_text(code)
    options = ["env=function", "env.run=mine:run", "env.tasks=tasks.jsonl", "split=all", option.lstrip("+")]
    done = subprocess.run([BIN / "mempi-eval", *options], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"mine.py, line {line}" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("on_policy", [False, True])
def test_a_loss_that_pays_forty_does_not_beat_a_win(on_policy):
    def run(task, hint):
        return RolloutResult(40 if hint else 100, success=not hint)

    options = ["experiment=smoke", "distill.enabled=false", "algo.imitation_weight=0", "memories=[mempi]"]
    options.append(f"algo.on_policy={on_policy}")
    assert train(run, TASKS, output_dir="out", overrides=options).results["mempi"]["success"] == 1
    deltas = [row["delta"] for row in read_jsonl("out/metrics.jsonl") if row.get("delta") is not None]
    assert deltas and min(deltas) > 0.5


def test_the_first_action_counts_where_the_task_is_in_the_system_prompt():
    def run(task, hint):
        said = [("system", f"Do this: {task.goal}"), ("assistant", "knock"), ("user", "Who?"), ("assistant", "me")]
        return RolloutResult(1, messages=[{"role": role, "content": text} for role, text in said])

    bare(run)
    assert [step["action"] for step in read_jsonl("out/episodes.jsonl")[0]["steps"]] == ["knock", "me"]


def test_a_pandas_table_is_a_task_a_row_and_objects_in_data_are_fingerprinted():
    table = pandas.DataFrame({"goal": ["Go.", "Stay."], "split": "test", "answer": [1, None]})
    assert bare(lambda task, hint: task.data["answer"] == 1, tasks=table)["success"] == 0.5
    data = [Step("a", ""), Step("b", ""), {1}, {2}, Path("a"), Path("b")]
    assert len({TaskList([Task("t", "Go.", data=each)]).fingerprint() for each in data}) == len(data)


def test_a_commands_scripts_are_fingerprinted_and_its_log_is_not():
    def sources(script, log):
        Path("agent.sh").write_text(script)
        Path("agent.log").write_text(log)
        options = config("env=command", "env.command=sh agent.sh agent.log", "env.tasks=t.csv", "output_dir=out")
        assert Path(options.stage_dir) == Path("out/stages")
        return sources_of(options, TaskList(["Go."]))

    assert sources("a", "1") == sources("a", "2") != sources("b", "2")
