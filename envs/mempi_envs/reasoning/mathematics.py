"""MATH and GSM8K. math-verify decides whether an answer equals the gold one."""

import logging
import re
import threading
from typing import Any

from mempi.errors import require_extra
from mempi_envs.base import Scene
from mempi_envs.reasoning.problems import Problem, ProblemSuite, answered, id_of
from mempi_envs.task_files import Record, text

INSTRUCTION = r"Reason step by step, and put the final answer in \boxed{}."
SECONDS = 5


class Math(ProblemSuite[str]):
    """Problems with one final answer, from MATH's or GSM8K's files in `data_dir`."""

    name = family = "math"
    needs_main_thread = True  # for the time limit of its grader

    def __init__(self, data_dir: str) -> None:
        require_extra("math", "math_verify")
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        super().__init__(data_dir, "problem question", "MATH's or GSM8K's problems", _problem)

    def grade(self, gold: str, reply: str) -> Scene:
        from math_verify import parse, verify

        # Its time limit is a signal, which only the main thread may set.
        limit = SECONDS if threading.current_thread() is threading.main_thread() else None

        def read(written: str) -> Any:
            return parse(written, parsing_timeout=limit)

        final = last_boxed(reply)
        found = read(reply if final is None else rf"\boxed{{{final}}}")
        won = final == gold or bool(found and verify(read(rf"\boxed{{{gold}}}"), found, timeout_seconds=limit))
        return answered(str(found[-1]) if found else final or "", won, float(won))


def last_boxed(written: str) -> str | None:
    """What the last LaTeX `boxed` or `fbox` holds, or None if there is none or it is never closed."""
    opening = list(re.finditer(r"\\(?:boxed|fbox)\s*(?:(\{)|([^\s$]+))", written))
    if not opening:
        return None
    last = opening[-1]
    depth = 1
    if last[2]:
        return last[2]
    for brace in re.finditer(r"\\.|[{}]", written[last.end() :], re.DOTALL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return written[last.end() : last.end() + brace.start()].strip()
    return None


def _problem(record: Record) -> Problem[str]:
    goal = text(record["problem"] if "problem" in record else record["question"])
    stated = "" if record.get("answer") is None else str(record["answer"]).strip()
    if "####" in stated:
        steps, _, result = stated.rpartition("####")
        gold: str | None = result.strip().replace(",", "")
        solution = re.sub(r"<<.{0,200}?>>", "", steps) + rf"The answer is \boxed{{{gold}}}."
    else:
        gold = stated or last_boxed(text(record["solution"]))
        solution = str(record.get("solution") or rf"\boxed{{{gold}}}")
    if not gold:
        raise ValueError("it states no answer")
    kind = str(record.get("subject") or record.get("type") or "all")
    return Problem(id_of(record, goal), goal, INSTRUCTION, gold, solution, kind)
