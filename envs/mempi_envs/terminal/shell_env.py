"""Shell tasks: an action is a bash command, `answer: …` or `finish`."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mempi.agents.checks import REPORT_RESULT
from mempi.errors import BrokenTaskError
from mempi.utils.seeding import digest
from mempi_envs.base import Scene, SplitSuite, TextEnv, hash_splits, require_steps
from mempi_envs.terminal.answers import NO_OUTPUT, READERS, final_answer
from mempi_envs.terminal.bubblewrap import Bubblewrap
from mempi_envs.terminal.sandbox import MAX_SCRIPT_BYTES, Result, Sandbox, SandboxError, Shell

OPENING = "You are root in a bash shell."
MAX_OFFERED_ANSWER_CHARS = 80

# Each command is a new bash, so that none can wedge the shell; folder, variables and functions go over in a file.
_STATE = "/dev/shm/.shell"
_KEEP_STATE = f"""[ -f {_STATE} ] && . {_STATE} 2>/dev/null
shopt -s expand_aliases
_keep() {{ set +eux; for _name in $(compgen -v); do case $_name in
  BASH*|_*|SHLVL|*RANDOM|SECONDS|EPOCH*|LINENO|FUNCNAME|PIPESTATUS|DIRSTACK|GROUPS|HISTCMD|*PWD) ;;
  *) declare -p $_name;; esac; done; declare -f; alias; umask -p; printf 'cd %q\\n' "$PWD"; }}
trap '{{ _keep >{_STATE}; }} 2>/dev/null' EXIT
_command=$1; shift; eval "$_command"
"""
# As `docker exec` does, this gives the background jobs that still hold a command's output two seconds to end.
_LINGER = """exec 5> >(exec cat); relay=$!
"$@" >&5 2>&5 5>&-; status=$?; exec 5>&-
kill -0 $relay 2>/dev/null && timeout 2 tail -s 0.01 --pid=$relay -f /dev/null
exit $status
"""
_COMPILE = 'f=$(mktemp) && printf %s "$1" | {compiler} -x {language} -o "$f" - && shift && "$f" "$@"'
_INTERPRETERS = {
    "bash": lambda code: ["bash", "-c", code, "bash"],
    "python": lambda code: ["python3", "-c", code],
    "c": lambda code: ["bash", "-c", _COMPILE.format(compiler="gcc", language="c"), "bash", code],
    "cpp": lambda code: ["bash", "-c", _COMPILE.format(compiler="g++", language="c++"), "bash", code],
}


@dataclass(frozen=True)
class Script:
    """Source code that sets a task up or checks it, in bash, python, c or cpp."""

    code: str
    language: str = "bash"

    @property
    def command(self) -> list[str]:
        """The program and arguments that run the code, compiling it if need be. More arguments may follow."""
        return _INTERPRETERS[self.language](self.code)

    def __post_init__(self) -> None:
        if self.language not in _INTERPRETERS or not isinstance(self.code, str):
            raise ValueError(f"a script must be text in one of {', '.join(_INTERPRETERS)}")


@dataclass(frozen=True)
class ShellTask:
    """A goal, with the scripts that set it up and grade it.

    It is solved when the answer matches `pattern`, if there is one, and every check passes.

    A check gets the answer, then what each earlier check printed, as arguments. A check that is a name from `READERS`
    compares the answer with what the one before it printed.
    """

    goal: str
    setup: tuple[Script, ...] = ()
    start: str | None = None  # runs in the agent's own shell
    pattern: str | None = None
    checks: tuple[Script | str, ...] = ()
    solution: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()
    kind: str = "all"
    missing: str | None = None  # why it cannot be run from the files at hand


def run_and_report(script: Script) -> tuple[str, str]:
    """The solution that runs a script and answers with what it printed."""
    return f"{shlex.join(script.command)} 2>/dev/null", REPORT_RESULT


class ShellSuite(SplitSuite):
    """The base of the shell suites: tasks by id, played in `sandbox`, which is Bubblewrap if None."""

    deterministic = False  # commands read the clock and draw random numbers
    needs_screening = True
    keeps_state = True  # between one command and the next
    lingers = False  # a command's background jobs get a moment to end before the next one starts

    def __init__(self, tasks: Mapping[str, ShellTask], sandbox: Sandbox | None, max_steps: int) -> None:
        require_steps(max_steps)
        self.tasks = tasks
        self.sandbox = sandbox or Bubblewrap()
        self.max_steps = max_steps
        super().__init__(hash_splits(tasks))

    def check(self) -> None:
        self.sandbox.check()

    def fingerprint(self) -> str:
        return digest(self.tasks)

    def make_env(self) -> "ShellEnv":
        return ShellEnv(self)

    def solution(self, task_id: str) -> list[str]:
        return list(self.tasks[task_id].solution)

    def kind(self, task_id: str) -> str:
        return self.tasks[task_id].kind


class ShellEnv(TextEnv):
    """Plays each episode in a fresh sandbox, and grades it when the agent answers or finishes."""

    family = "terminal"

    def __init__(self, suite: ShellSuite) -> None:
        self._suite = suite
        self._task = ShellTask("")
        self._shell: Shell | None = None
        super().__init__(suite.task_ids("all"), suite.max_steps)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self.close()
        self._task = task = self._suite.tasks[task_id]
        if task.missing:
            raise BrokenTaskError(task.missing)
        self._shell = self._open(task_id)
        for command in [script.command for script in task.setup] + ([self._typed(task.start)] if task.start else []):
            result = self._run(command)
            if result.status:
                self.close()
            require_set_up(result)
        return task.goal, Scene(OPENING, task.candidates)

    def perform(self, action: str) -> Scene:
        if (answer := final_answer(action)) is not None:
            return self._grade(Scene("You are done.", understood=True), answer)
        if not action.strip() or len(action.encode(errors="replace")) > MAX_SCRIPT_BYTES:
            told = f"Give one bash command of at most {MAX_SCRIPT_BYTES:,} bytes, or `answer: <text>`, or `finish`."
            return Scene(told, self._task.candidates, understood=False)
        result = self._run(self._typed(action))
        return Scene(_show(result), self._offer(result), understood=True, error=result.status != 0)

    def time_up(self, last: Scene) -> Scene:
        """Grades with an empty answer, so a change that was made still counts."""
        return self._grade(last, "")

    def close(self) -> None:
        if self._shell:
            self._shell.close()
            self._shell = None

    def _open(self, task_id: str) -> Shell:
        return self._suite.sandbox.start()

    def _typed(self, command: str) -> list[str]:
        return ["bash", "-c", _KEEP_STATE, "bash", command] if self._suite.keeps_state else Script(command).command

    def _run(self, command: list[str], checking: bool = False) -> Result:
        assert self._shell
        if self._suite.lingers and not checking:
            command = ["bash", "-c", _LINGER, "bash", *command]
        return self._shell.run(command, checking=checking)

    def _offer(self, result: Result) -> tuple[str, ...]:
        """For an agent that can only rank, a command that worked is followed by the end of the task."""
        if not self._task.candidates or result.status:
            return self._task.candidates
        printed = result.output.strip()[:MAX_OFFERED_ANSWER_CHARS]
        return (f"answer: {printed}" if printed else "finish",)

    def _grade(self, scene: Scene, answer: str) -> Scene:
        problem = self._first_problem(answer[: MAX_SCRIPT_BYTES // 4])
        self.close()
        return replace(
            scene, actions=(), reward=float(not problem), won=not problem, lost=bool(problem), feedback=problem
        )

    def _first_problem(self, answer: str) -> str | None:
        if self._task.pattern is not None and not re.search(self._task.pattern, answer):
            return "the answer is wrong"
        arguments = [answer]
        for check in self._task.checks:
            if isinstance(check, str):
                expected = READERS[check](arguments[-1])
                if expected is None:
                    return f"the reference printed no {check} to compare with"
                if READERS[check](answer) != expected:
                    return "the answer is wrong"
                continue
            result = self._run([*check.command, *arguments], checking=True)
            if result.timed_out:
                raise SandboxError("a check ran out of time")
            if result.status:
                return f"a check exited with status {result.status}"
            arguments.append(result.output)
        return None


def require_set_up(result: Result) -> None:
    """Raises a BrokenTaskError if this step of a task's set-up failed."""
    if result.status:
        raise BrokenTaskError(f"its set-up failed: {' '.join(_show(result).split())[-200:]}")


def _show(result: Result) -> str:
    notes = ["[the rest of the output is cut]"] if result.cut else []
    if result.status:
        notes.append("[stopped: out of time]" if result.timed_out else f"[exit status {result.status}]")
    return "\n".join(filter(None, [result.output.strip(), *notes])) or NO_OUTPUT
