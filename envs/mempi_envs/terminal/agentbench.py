"""AgentBench's operating-system and database tasks."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from mempi.formats.tables.tables import read_text
from mempi_envs.task_files import Record, distinct, load_tasks, text
from mempi_envs.terminal.answers import READERS, same_values
from mempi_envs.terminal.database import Table
from mempi_envs.terminal.mariadb import Server
from mempi_envs.terminal.sandbox import Sandbox
from mempi_envs.terminal.shell_env import Script, ShellSuite, ShellTask, run_and_report
from mempi_envs.terminal.sql_env import SqlSuite, SqlTask

COMPARATORS = {f"check/{name}-match.py": name for name in READERS}


class AgentbenchOs(ShellSuite):
    """AgentBench's shell tasks, from its files in `data_dir`: questions about a system, and changes to it."""

    name = "agentbench_os"

    def __init__(self, data_dir: str, max_steps: int = 8, sandbox: Sandbox | None = None) -> None:
        tasks = load_tasks(data_dir, "evaluation", "AgentBench's OS tasks", _os_task, skip=_holds_scripts)
        # The benchmark itself lists a few tasks twice, and its scores count both.
        tasks = distinct(tasks, repr, whole_files=True)
        super().__init__(tasks, sandbox, max_steps)


class AgentbenchDb(SqlSuite):
    """AgentBench's SQL tasks, from its files in `data_dir`: questions about one table, and changes to it."""

    name = "agentbench_db"

    def __init__(
        self, data_dir: str, max_steps: int = 5, statement_seconds: float = 20.0, server: Server | None = None
    ) -> None:
        tasks = load_tasks(data_dir, "table", "AgentBench's database tasks", _db_task)
        tasks = distinct(tasks, lambda task: (task.goal, task.table, task.statement))
        super().__init__(tasks, server, max_steps, statement_seconds)


def _holds_scripts(folder: Path) -> bool:
    """The benchmark's `scripts/` also holds drafts of tasks, in a form that it does not run."""
    return folder.name == "scripts" and folder.with_name("data").is_dir()


def _os_task(record: Record, path: Path) -> ShellTask:
    goal = text(record["description"])
    evaluation = record["evaluation"]
    create = record.get("create")
    init = create.get("init") if isinstance(create, dict) else None  # AgentBench's loader ignores a list here too
    try:
        setup = tuple(_script(each, path) for each in _listed(init))
        start = _script(record["start"], path).code if record.get("start") else None
        example = _script(evaluation["example"], path) if evaluation.get("example") else None
        if evaluation.get("match") is not None:
            pattern, answer = _match(evaluation["match"])
            solution = (f"answer: {answer}",) if answer is not None else run_and_report(example) if example else ()
            return ShellTask(goal, setup, start, pattern, solution=solution, kind="question")
        checks = tuple(_check(each, example, path) for each in _listed(evaluation["check"]))
    except FileNotFoundError as error:
        return ShellTask(goal, missing=f"it needs {error}, from AgentBench's scripts folder")
    if not checks or isinstance(checks[0], str):
        raise ValueError("it has nothing to check the answer with")
    kind = "question" if example in checks else "change"
    return ShellTask(goal, setup, start, None, checks, run_and_report(example) if example else (), kind=kind)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _match(rule: Any) -> tuple[str, str | None]:
    """A pattern for the answer, and the answer itself where it is given."""
    if isinstance(rule, dict) and "regex" in rule:
        try:
            return re.compile(rule["regex"]).pattern, None
        except re.error as error:
            raise ValueError(f"its regex is wrong: {error}") from error
    answer = str(rule["answer"] if isinstance(rule, dict) else rule).strip()
    return rf"\A{re.escape(answer)}\Z", answer


def _check(entry: Any, example: Script | None, path: Path) -> Script | str:
    if entry is not None:
        return (isinstance(entry, dict) and COMPARATORS.get(entry.get("file", ""))) or _script(entry, path)
    if example is None:
        raise KeyError("example")
    return example


def _script(entry: Any, path: Path) -> Script:
    if isinstance(entry, str):
        return Script(entry)
    code = entry["code"] if "code" in entry else read_text(_script_file(entry["file"], path))
    return Script(code, entry.get("language", "bash"))


def _script_file(name: str, path: Path) -> Path:
    """`data/3/a.json` finds its scripts in `scripts/3/`, `data/dev.json` in `scripts/dev/`, the training file in 7."""
    folder = path.resolve().parent
    if folder.name.isdecimal():
        scripts = folder.parents[1] / "scripts" / folder.name
    else:
        scripts = folder.parent / "scripts" / (path.stem if folder.name == "data" else "7")
    file = (scripts / name).resolve()
    if not (file.is_relative_to(scripts.resolve()) and file.is_file()):
        raise FileNotFoundError(name)
    return file


def _db_task(record: Record, _: Path) -> SqlTask:
    described = record["table"]["table_info"]
    # AgentBench ignores the declared types, and its hashes are of text columns.
    columns = [(column["name"], "TEXT") for column in described["columns"]]
    table = Table(record["table"]["table_name"], columns, [[str(cell) for cell in row] for row in described["rows"]])
    goal = text(record["description"])
    labels = _listed(record["label"])
    if text(_listed(record["type"])[0]).upper() not in ("INSERT", "UPDATE", "DELETE"):
        return SqlTask(goal, table, (record.get("sql") or {}).get("query", ""), partial(same_values, expected=labels))
    found = re.search(r"[0-9a-f]{32}", record["answer_md5"].lower())
    if not found:
        raise ValueError("answer_md5 holds no hash")
    return SqlTask(goal, table, text(labels[0]), table_hash=found[0])
