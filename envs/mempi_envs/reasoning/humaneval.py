"""HumanEval, run in the sandbox. The docstring's examples are the visible tests; the benchmark's own stay hidden."""

import ast
import json
import re
import secrets
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from mempi.errors import require
from mempi_envs.base import Scene
from mempi_envs.reasoning.problems import Problem, ProblemSuite, id_of
from mempi_envs.task_files import Record, text
from mempi_envs.terminal.bubblewrap import Bubblewrap
from mempi_envs.terminal.sandbox import MAX_SCRIPT_BYTES, Sandbox

INSTRUCTION = "Complete the function."
_FENCE = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)
_GIVES = r"[ \t]*(?:==?>|->|➞|==?|(?:#\s*)?(?:should )?returns?:?|#\s*=>|\n)[ \t]*(.+)"
_PROGRAM = Path(__file__).with_name("run_tests.py")


@dataclass(frozen=True)
class Function:
    """One HumanEval problem: the function's header and docstring, its name, hidden tests and reference body."""

    prompt: str
    name: str
    test: str
    solution: str


class HumanEval(ProblemSuite[Function]):
    """Python functions to complete, from the benchmark's files in `data_dir`."""

    name = "humaneval"
    family = "code"

    def __init__(self, data_dir: str, sandbox: Sandbox | None = None) -> None:
        self._sandbox = sandbox or Bubblewrap()
        super().__init__(data_dir, "entry_point", "HumanEval's problems", _problem)

    def check(self) -> None:
        self._sandbox.check()
        with closing(self._sandbox.start()) as shell:
            require(not shell.run(["python3", "-c", ""]).status, "HumanEval needs python3 in the sandbox; install it")

    def grade(self, gold: Function, reply: str) -> Scene:
        """The hidden tests decide the reward. The text shown tells only how the docstring's examples went."""
        blocks = _FENCE.findall(reply) or [reply]
        code = next((block for block in reversed(blocks) if f"def {gold.name}" in block), blocks[0])
        shown = examples(gold)
        problem = self._problem_in(gold.prompt, code, "", shown)
        # A few docstrings state a wrong result, and such an example is no test.
        while gold.solution and (blamed := [each for each in shown if problem.startswith(f"{each[0]} gives")]):
            if not self._problem_in(gold.prompt, gold.solution, "", blamed):
                break
            shown = [each for each in shown if each not in blamed]
            problem = self._problem_in(gold.prompt, code, "", shown)
        won = not self._problem_in(gold.prompt, code, f"{gold.test}\ncheck({gold.name})", [])
        told = problem or ("It passes the examples." if shown else "It runs; there are no examples to try.")
        looks_solved = not problem if problem or shown else None
        understood = not problem.startswith(("SyntaxError", "IndentationError"))
        return Scene(told, reward=float(won), won=won, lost=not won, understood=understood, looks_solved=looks_solved)

    def _problem_in(self, prompt: str, code: str, test: str, shown: list[tuple[str, str]]) -> str:
        """Empty if all passes. Only the marker proves that, since the code may exit by itself."""
        marker = secrets.token_hex(8)
        job = json.dumps([prompt, code, test, shown])
        if len(job) > MAX_SCRIPT_BYTES:
            return "The code is too long."
        with closing(self._sandbox.start()) as shell:
            result = shell.run(["python3", "-I", "-c", _PROGRAM.read_text(), job, marker], checking=True)
        if result.output.strip() == marker:
            return ""
        return "It ran out of time." if result.timed_out else result.output.strip()[:300] or "It ended early."


def examples(function: Function) -> list[tuple[str, str]]:
    """The calls in the docstring that state a literal result, in any of the ways that HumanEval writes them."""
    docstring = function.prompt.rpartition(f"def {function.name}")[2].partition("\n")[2]
    found = []
    for call, result in re.findall(rf"\b({re.escape(function.name)}\(.{{0,500}}?\)){_GIVES}", docstring):
        result = result.strip().rstrip(".")
        result = {"true": "True", "false": "False"}.get(result, result)
        with suppress(MemoryError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError):
            ast.literal_eval(f"[{call.partition('(')[2][:-1]}], ({result}\n)")
            found.append((call, result))
    return found


def _problem(record: Record) -> Problem[Function]:
    goal = text(record["prompt"])
    name = text(record["entry_point"])
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not a function's name")
    function = Function(record["prompt"], name, text(record["test"]), str(record.get("canonical_solution") or ""))
    return Problem(id_of(record, goal), goal, INSTRUCTION, function, function.solution)
