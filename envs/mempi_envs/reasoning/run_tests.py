"""Runs inside the sandbox: loads a completion, tries it, and prints the marker or the first thing that went wrong."""

import json
import math
import os
import sys
import textwrap
from contextlib import suppress


def load(prompt: str, code: str, scope: dict[str, object]) -> None:
    """Runs the completion in `scope`. The code is whole functions or just a body, whose indent may have been lost."""
    whole = not code[:1].isspace() and any(line.startswith("def ") for line in code.splitlines())
    bodies = [code] if code[:1].isspace() else [f"    {code}", textwrap.indent(code, "    ")]
    for parts in [[prompt, code]] * whole + [[f"{prompt}\n{body}"] for body in bodies]:
        with suppress(SyntaxError):
            programs = [compile(part, "completion", "exec") for part in parts]
            break
    else:
        programs = [compile(code if whole else f"{prompt}\n{bodies[0]}", "completion", "exec")]
    for program in programs:
        exec(program, scope)


def verdict(job: str, marker: str) -> str:
    """`marker` if all passes, or else the first failure. `job` is JSON: [prompt, code, test, examples]."""
    prompt, code, test, examples = json.loads(job)
    scope: dict[str, object] = {"__name__": "completion"}
    try:
        load(prompt, code, scope)
        for call, stated in examples:
            got = eval(call, scope)
            wanted = eval(stated)
            if got != wanted and not (isinstance(got, float) and math.isclose(got, wanted, rel_tol=1e-6)):
                return f"{call} gives {got!r}, not {wanted!r}."
        exec(test, scope)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return marker


if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.argv[1:] = []
    report = os.dup(1)
    os.dup2(2, 1)  # what the code prints is dropped
    os.write(report, verdict(*arguments)[:300].encode(errors="replace"))
    os._exit(0)
