"""A simulated agent that is noisy, and writes down every call. Its luck depends on the request alone."""

import os
from contextlib import suppress
from pathlib import Path

from mempi import RolloutResult, Task
from mempi.utils.seeding import derive_seed

SMALL = ["guide=tiny", "guide.lora.rank=2", 'guide.prompt.template="{task}"', "guide.prompt.max_hint_tokens=3"]


def doors(count, keys="abcd", first=0):
    return [Task(f"t{n}", f"Door {n} is {keys[n % len(keys)]}") for n in range(first, first + count)]


def run(task, hint, seed):
    """It mostly uses the key that a hint names, and otherwise guesses."""
    with Path("calls").open("a") as calls:
        calls.write(f"{task.id}\t{hint!r}\t{seed}\n")
    with suppress(FileNotFoundError):  # no kill is due, or another thread has just seen to it
        if int(Path("kill-at").read_text()) <= count():
            Path("kill-at").unlink()
            os.killpg(0, 9)
    luck = derive_seed(task.id, hint, seed)
    key = hint if hint and luck % 10 else "abcdxy"[luck // 10 % 6]
    messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": key}]
    return RolloutResult(float(key == task.goal[-1]), messages=messages, tokens=10 + len(hint or ""))


def calls():
    return Path("calls").read_text().splitlines() if Path("calls").exists() else []


def count():
    return len(calls())
