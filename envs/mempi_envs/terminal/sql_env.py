"""Database tasks: an action is one SQL statement, `answer: …` or `finish`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from mempi.agents.checks import REPORT_RESULT
from mempi.errors import require
from mempi.utils.seeding import digest
from mempi_envs.base import Scene, SplitSuite, TextEnv, hash_splits
from mempi_envs.terminal.answers import final_answer, rows_of
from mempi_envs.terminal.database import Database, Table
from mempi_envs.terminal.mariadb import Server
from mempi_envs.terminal.row_order import fits, places

MAX_STATEMENT_CHARS = 100_000


@dataclass(frozen=True)
class SqlTask:
    """A goal on one table, which the SQL in `statement` solves.

    A question has `accepts`; a change has the hash of the table that it should leave.
    """

    goal: str
    table: Table
    statement: str
    accepts: Callable[[str], bool] | None = None
    table_hash: str | None = None
    recorded_rows: Sequence[Sequence[object]] = ()  # from MySQL, if `accepts` wants just these, in order


class SqlSuite(SplitSuite):
    """The base of the SQL suites: tasks by id, on `server` or a private one. `seconds` bounds each statement."""

    deterministic = False  # an agent may ask for the time, or for rows in no order
    needs_screening = True

    def __init__(self, tasks: Mapping[str, SqlTask], server: Server | None, max_steps: int, seconds: float) -> None:
        require(min(max_steps, seconds) > 0, "env.max_steps and env.statement_seconds must be above 0")
        self.tasks = tasks
        self.server = server or Server()
        self.max_steps = max_steps
        self.seconds = seconds
        super().__init__(hash_splits(tasks))

    def check(self) -> None:
        self.server.check()

    def fingerprint(self) -> str:
        return digest([(task.goal, task.table, task.statement, task.table_hash) for task in self.tasks.values()])

    def make_env(self) -> "SqlEnv":
        return SqlEnv(self)

    def solution(self, task_id: str) -> list[str]:
        task = self.tasks[task_id]
        return [task.statement, REPORT_RESULT if task.accepts else "finish"]

    def kind(self, task_id: str) -> str:
        return "question" if self.tasks[task_id].accepts else "change"


class SqlEnv(TextEnv):
    """Plays each episode in a fresh database, and grades it when the agent answers or finishes."""

    family = "database"

    def __init__(self, suite: SqlSuite) -> None:
        self._suite = suite
        self._server = suite.server.another()
        self._database: Database | None = None
        super().__init__(suite.task_ids("all"), suite.max_steps)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._drop()
        self._task = self._suite.tasks[task_id]
        self._last_error = ""
        table = self._task.table
        self._database = Database(self._server, table, self._suite.seconds)
        columns = ", ".join(f"`{name}`" for name, _ in table.columns)
        return self._task.goal, Scene(f"The table `{table.name}` has the columns {columns}.")

    def perform(self, action: str) -> Scene:
        if (answer := final_answer(action)) is not None:
            return self._grade(Scene("You are done.", understood=True), answer)
        if not action.strip() or len(action) > MAX_STATEMENT_CHARS:
            return Scene("Give one SQL statement, or `answer: <rows>`, or `finish`.", understood=False)
        assert self._database
        shown, failed = self._database.execute(action)
        self._last_error = shown if failed else ""
        return Scene(shown, understood=True, error=failed)

    def time_up(self, last: Scene) -> Scene:
        """Grades with an empty answer, so a change that was made still counts."""
        return self._grade(last, "")

    def close(self) -> None:
        self._drop()
        self._server.close()

    def _grade(self, scene: Scene, answer: str) -> Scene:
        assert self._database
        task = self._task
        won = self._is_right(answer) if task.accepts else self._database.table_hash() == task.table_hash
        self._drop()
        wrong = f"the answer {answer[:80]} is wrong" if task.accepts else "the table is not as it should be"
        feedback = None if won else self._last_error or wrong
        return replace(scene, reward=float(won), won=won, lost=not won, feedback=feedback)

    def _is_right(self, answer: str) -> bool:
        """On MySQL, the benchmark's own verdict. On MariaDB, any other result that the task's SQL allows is right."""
        task = self._task
        assert task.accepts and self._database
        if not answer:
            return False
        if task.accepts(answer):
            return True
        rows = rows_of(answer)
        recorded = task.recorded_rows
        if not (self._database.is_mariadb and recorded and len(rows) == len(recorded)):
            return False
        with closing(Database(self._server, task.table, self._suite.seconds)) as untouched:
            allowed = places(task.statement, len(recorded[0]), lambda query: rows_of(untouched.execute(query)[0]))
        # If the record is not among those results, the servers disagree on more than order.
        return fits(recorded, allowed) and fits(rows, allowed)

    def _drop(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
