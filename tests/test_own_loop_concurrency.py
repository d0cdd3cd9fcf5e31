"""How the episodes of an agent with a loop of its own run side by side, and are abandoned."""

import asyncio
import subprocess
import sys
import threading

import pytest
from own_loop_helpers import bare


def test_an_async_episode_that_times_out_is_cancelled():
    cancelled = threading.Event()

    async def run(task, hint):
        try:
            await asyncio.sleep(60 * (task.id == "test0"))
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return True

    assert bare(run, "env.timeout=0.5", "rollout.retries=0")["faults"] == 1 and cancelled.wait(10)


def test_an_async_agents_blocking_calls_are_not_held_to_asyncios_32_threads():
    everyone = threading.Barrier(40, timeout=20)

    async def run(task, hint):
        await asyncio.gather(*(asyncio.to_thread(everyone.wait) for _ in range(10)))
        with pytest.raises(ValueError, match="invalid literal"):
            await asyncio.get_running_loop().run_in_executor(None, int, "x")
        return True

    row = bare(run, "rollout.retries=0")
    assert (row["tasks"], row["success"]) == (4, 1)


def test_a_blocking_call_that_hangs_in_an_async_agent_lets_the_program_end():
    script = """
import asyncio, threading
from mempi_eval import evaluate

async def run(task, hint):
    if task.goal == "hangs":
        await asyncio.to_thread(threading.Event().wait)
    return True

options = ["env.timeout=0.5", "rollout.retries=0", "memories=[none]", "tokenizer=tiny"]
tasks = {"train": ["a"], "validation": ["b"], "test": ["hangs", "c", "d", "e"]}
assert evaluate(run, tasks, output_dir="out", overrides=options).results["none"]["faults"] == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_episodes_run_side_by_side_or_in_the_callers_thread():
    everyone = threading.Barrier(4, timeout=20)
    assert bare(lambda task, hint: everyone.wait() >= 0)["success"] == 1
    caller = threading.current_thread()
    assert bare(lambda task, hint: threading.current_thread() is caller, "env.concurrency=0")["success"] == 1
