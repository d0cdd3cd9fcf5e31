"""LifelongAgentBench's operating-system and database tasks."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from mempi_envs.task_files import Record, distinct, load_tasks, nested, text
from mempi_envs.terminal.answers import same_rows
from mempi_envs.terminal.database import Table
from mempi_envs.terminal.mariadb import Server
from mempi_envs.terminal.sandbox import Sandbox
from mempi_envs.terminal.shell_env import Script, ShellSuite, ShellTask
from mempi_envs.terminal.sql_env import SqlSuite, SqlTask


class LifelongOs(ShellSuite):
    """LifelongAgentBench's shell tasks, from its files in `data_dir`. Each command runs in a fresh shell."""

    name = "lifelong_os"
    keeps_state = False
    lingers = True  # some checks count on it

    def __init__(self, data_dir: str, max_steps: int = 5, sandbox: Sandbox | None = None) -> None:
        tasks = load_tasks(data_dir, "evaluation_info", "LifelongAgentBench's OS tasks", _os_task)
        super().__init__(distinct(tasks, repr), sandbox, max_steps)
        self.sandbox = self.sandbox.opened_to_programs()


class LifelongDb(SqlSuite):
    """LifelongAgentBench's SQL tasks, from its files in `data_dir`. A question's rows must come in order."""

    name = "lifelong_db"

    def __init__(
        self, data_dir: str, max_steps: int = 3, statement_seconds: float = 20.0, server: Server | None = None
    ) -> None:
        tasks = load_tasks(data_dir, "answer_info", "LifelongAgentBench's database tasks", _db_task)
        tasks = distinct(tasks, lambda task: (task.goal, task.table, task.statement))
        super().__init__(tasks, server, max_steps, statement_seconds)


def _os_task(record: Record, _: Path) -> ShellTask:
    evaluation = nested(record["evaluation_info"])
    reference = _script(evaluation["ground_truth_command_item"])
    return ShellTask(
        goal=text(record["instruction"]),
        setup=(_script(record["initialization_command_item"]),),
        checks=(_script(evaluation["evaluation_command_item"]),),
        solution=(reference.code if reference.language == "bash" else shlex.join(reference.command), "finish"),
        kind="change",
    )


def _script(item: Any) -> Script:
    item = nested(item)
    return Script(item["script"], item["command_name"])


def _db_task(record: Record, _: Path) -> SqlTask:
    described = nested(record["table_info"])
    answer = nested(record["answer_info"])
    columns = [(column["name"], column["type"]) for column in nested(described["column_info_list"])]
    table = Table(described["name"], columns, [list(row) for row in nested(described["row_list"])])
    goal = text(record["instruction"])
    statement = text(answer["sql"])
    if answer.get("md5"):
        return SqlTask(goal, table, statement, table_hash=text(answer["md5"]).lower())
    rows = [list(row) for row in nested(answer["direct"])]
    return SqlTask(goal, table, statement, partial(same_rows, expected=rows), recorded_rows=rows)
