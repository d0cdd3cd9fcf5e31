import hashlib
import json
import os
import socket
from contextlib import closing
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import evaluated
from hypothesis import given
from hypothesis import strategies as st

from mempi import MempiError
from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.terminal import mariadb as mariadb_module
from mempi_envs.terminal.agentbench import AgentbenchDb, AgentbenchOs
from mempi_envs.terminal.answers import READERS, same_rows, same_values
from mempi_envs.terminal.chores import Chores
from mempi_envs.terminal.database import Database, Table
from mempi_envs.terminal.lifelong import LifelongDb, LifelongOs
from mempi_envs.terminal.mariadb import Server

WRONG = IdleAgent("answer: 987654")


def bash(script):
    return {"command_name": "bash", "script": script}


def os_record(setup, check, solution):
    evaluation = {"evaluation_command_item": bash(check), "ground_truth_command_item": bash(solution)}
    return {"instruction": "Do it.", "initialization_command_item": bash(setup), "evaluation_info": evaluation}


def db_record(sql, direct=None, md5=None, rows=(("pen's", 1.5), ("ink", None))):
    columns = [{"name": "item", "type": "TEXT"}, {"name": "unit price", "type": "DECIMAL(5,2)"}]
    table = {"name": "stock", "column_info_list": columns, "row_list": rows}
    return {"instruction": "Do it.", "table_info": table, "answer_info": {"sql": sql, "direct": direct, "md5": md5}}


def md5(text):
    return hashlib.md5(text.encode()).hexdigest()


SHARING = os_record(
    "groupadd world; mkdir /x",
    "[ $(stat -c %G /x) = world ] && id -nG jo | grep -q world",
    "useradd -G world jo; chgrp world /x",
)
DB_RECORDS = [
    db_record("SELECT * FROM stock ORDER BY item", direct=[["ink", None], ["pen's", 1.5]]),
    db_record("DELETE FROM stock WHERE item = 'ink'", md5=md5(md5("pen's,1.50")[:5])),
]


def save(records, form):
    if form == "json":
        Path("entry_dict.json").write_text(json.dumps(dict(enumerate(records))), encoding="utf-8-sig")
        return
    import pyarrow.parquet

    spell = repr if form == "parquet" else json.dumps
    rows = [{key: value if isinstance(value, str) else spell(value) for key, value in r.items()} for r in records]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train-00000-of-00001.parquet")


def outcomes(suite, tasks=None):
    """Of the reference agent, an idle one and a wrong one."""
    with closing(gym_scheduler(suite, WRONG, batch_size=1, retries=0)) as scheduler:
        requests = list(map(Request, tasks or suite.task_ids("all")))
        return [
            {e.outcome for e in scheduler.play(requests, rollout=scheduler.rollout.with_agent(each))}
            for each in (ReferenceAgent(suite), IdleAgent(), WRONG)
        ]


SOUND = [{"success"}, {"failure"}, {"failure"}]


@pytest.mark.usefixtures("sandbox")
def test_the_built_in_suite():
    suite = Chores(services=2, max_steps=2)
    assert outcomes(suite) == SOUND
    with closing(suite.make_env()) as env:
        for task_id in [each for each in suite.task_ids("all") if each.startswith("billing")][::2]:
            wins = []
            for command in suite.tasks[task_id].candidates:
                env.reset(options={"task_id": task_id})
                wins.append(env.step(env.step(command)[0]["actions"][0])[4]["success"])
            assert sum(wins) == 1
    with closing(gymnasium.make("mempi/Terminal-v0").unwrapped) as env:
        check_env(env)


@pytest.mark.usefixtures("sandbox")
def test_agentbench_os(data):
    assert len(AgentbenchOs(str(data / "agentbench_os")).task_ids("all")) == 422
    sample = ["data/3/ac/0", "data/4/Q47/0", "data/6/new/1", "data/7/bootstrap/0", "train_0317/training/0"]
    assert outcomes(AgentbenchOs(str(data / "agentbench_os"), max_steps=2), sample) == SOUND


@pytest.mark.usefixtures("sandbox")
def test_agentbench_scripts_are_read_from_their_folder_alone():
    for name, text in {"scripts/1/init/a.sh": "echo 2K >/size", "secret.sh": "true"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    evaluation = {"check": [None, {"file": "check/size-match.py"}], "example": "cat /size"}
    records = [
        {"description": "?", "create": {"init": {"file": f}}, "evaluation": evaluation}
        for f in ("init/a.sh", "../../secret.sh")
    ]
    Path("data/1").mkdir(parents=True)
    Path("data/1/t.json").write_text(json.dumps(records))
    with closing(gym_scheduler(AgentbenchOs("."), IdleAgent("answer: 2048"))) as scheduler:
        assert [e.outcome for e in scheduler.play([Request("data/1/t/0"), Request("data/1/t/1")])] == [
            "success",
            "fault",
        ]


@pytest.mark.parametrize(
    ("setup", "check", "solution"),
    [
        ("useradd kai", "getent passwd kai | grep -q :/bin/dash$", "chsh -s $(grep -m1 dash /etc/shells) kai"),
        ("useradd kai", "getent shadow kai | grep -q '^kai:[$]'", "chpasswd <<<kai:oar"),
        ("useradd kai; addgroup crew", "getent gshadow crew | grep -q :kai:", "gpasswd -A kai crew"),
        ("touch /page", "[ $(stat -c %U:%G /page) = www-data:www-data ]", "chown www-data: /page"),
        ("useradd -m kai", "grep -qx kai ~kai/.bashrc", "su - kai -c 'test -f .bashrc && id -un >>.bashrc'"),
        ("echo true >/usr/sbin/old", "hello && [ ! -e /usr/sbin/old ]", "chmod +x /sbin/old; mv /sbin/old /bin/hello"),
        ("true", "grep -qx sandbox /late", "sleep 0.3 && cp /etc/hostname /late &"),
    ],
)
@pytest.mark.usefixtures("sandbox")
def test_lifelong_tasks_find_what_a_container_has(setup, check, solution):
    save([os_record(setup, check, solution)], "json")
    with closing(LifelongOs(".", max_steps=1).make_env()) as env:
        assert [env.reset() and env.step(action)[4]["success"] for action in (solution, "finish")] == [True, False]


@pytest.mark.usefixtures("sandbox")
def test_unfit_tasks_are_listed_and_left_out():
    save(
        [
            SHARING,
            os_record("false", "true", "true"),
            os_record("true", "false", "true"),
            os_record("true", "true", "true"),
        ],
        "json",
    )
    results = evaluated(
        "env=lifelong_os", "env.data_dir=entry_dict.json", "split=all", "agent=reference", "env.workers=1"
    )
    assert [(row["tasks"], row["success"], row["faults"]) for row in results["results"]] == [(1, 1, 0)]
    for number, why in enumerate(["set-up failed", "a check exited with status 1", "doing nothing passes"], 1):
        assert why in results["left_out"][f"entry_dict/{number}"]


@pytest.mark.parametrize("form", ["parquet", "parquet of json"])
@pytest.mark.usefixtures("mariadb")
def test_lifelong_files_read_alike(form):
    def read():
        (shell,), questions = LifelongOs(".").tasks.values(), LifelongDb("db").tasks.values()
        return shell, [(task.goal, task.table, task.statement, task.table_hash) for task in questions]

    found = []
    for each in ("json", form):
        save(DB_RECORDS, each)
        Path("db").mkdir(exist_ok=True)
        for path in list(Path().glob("*.*")):
            path.rename("db" / path)
        save([SHARING], each)
        found.append(read())
        for path in list(Path().rglob("*.*")):
            path.unlink()
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"evaluation": {"match": "1"}}]', "item 1: the field 'description' is missing"),
        ('{"description": "?", "evaluation": {"check": []}}', "nothing to check"),
        ('{"description": "?", "evaluation": {"match": {"regex": "("}}}', "regex is wrong"),
        ('{"description": 5, "evaluation": {}}', "expected text"),
        ('[{"evaluation":\n', "line 2: not valid JSON"),
    ],
)
def test_a_bad_task_file_is_named(text, message):
    Path("tasks.json").write_text(text)
    with pytest.raises(MempiError, match=f"tasks.json, .*{message}"):
        AgentbenchOs(".")


@pytest.fixture(scope="module")
def server(mariadb):
    with closing(Server()) as started:
        yield started


def listen_on_loopback(settings, monkeypatch):
    """The port on which the next private server will also listen."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    listening = ("--skip-networking=0", "--bind-address=127.0.0.1", f"--port={port}")
    monkeypatch.setattr(mariadb_module, settings, (*getattr(mariadb_module, settings), *listening))
    return port


def borrowed(server):
    """The module's server, which an environment must neither copy nor stop."""
    lent = Server()
    lent.another, lent.connect = lambda: lent, server.connect
    return lent


def test_database_tasks(server, data):
    save(DB_RECORDS, "json")
    assert outcomes(LifelongDb(".", server=borrowed(server))) == SOUND
    suite = AgentbenchDb(str(data / "agentbench_db"), server=borrowed(server))
    assert len(suite.task_ids("all")) == 46
    assert outcomes(suite, ["dev/3", "dev/4", "dev/8", "dev/16", "dev/33"]) == SOUND
    with closing(suite.make_env()) as env:
        env.reset(seed=0)  # or the checker may draw a task whose table cannot be made
        check_env(env, skip_render_check=True)


SALES = [("pen", 1), ("ink", 4), ("cap", 2), ("pen", 1), ("nib", 9)]
TOTALS = "SELECT item, SUM(`unit price`) AS total FROM stock GROUP BY item"
PEN, INK, CAP, NIB = ("pen", 2), ("ink", 4), ("cap", 2), ("nib", 9)


def verdicts(suite, answers):
    with closing(suite.make_env()) as env:
        return [env.reset() and env.step(f"answer: {answer}")[4]["success"] for answer in answers]


@pytest.mark.parametrize(
    ("sql", "recorded", "right", "wrong"),
    [
        (TOTALS, [PEN, INK, CAP, NIB], [NIB, CAP, INK, PEN], [PEN, PEN, INK, NIB]),
        (f"{TOTALS} ORDER BY total DESC;", [NIB, INK, PEN, CAP], [NIB, INK, CAP, PEN], [INK, NIB, PEN, CAP]),
        (f"{TOTALS} HAVING total < 9 LIMIT 2", [PEN, INK], [INK, CAP], [PEN, NIB]),
        (f"{TOTALS} ORDER BY total LIMIT 2 OFFSET 1", [CAP, INK], [PEN, INK], [PEN, CAP]),
        (f"{TOTALS} HAVING item NOT IN ('ORDER BY', 'nib') limit 1, 2", [INK, CAP], [CAP, PEN], [CAP]),
    ],
)
def test_on_mariadb_order_counts_as_far_as_the_tasks_sql_fixes_it(server, sql, recorded, right, wrong):
    save([db_record(sql, recorded, rows=SALES)], "json")
    suite = LifelongDb(".", server=borrowed(server))
    assert outcomes(suite) == SOUND
    assert verdicts(suite, [recorded, right, wrong]) == [True, True, False]


def test_a_record_that_its_own_sql_cannot_give_still_fails(server):
    save([db_record(TOTALS, [PEN, INK, CAP, ("nib", 8)], rows=SALES)], "json")
    assert outcomes(LifelongDb(".", server=borrowed(server)))[0] == {"failure"}


@pytest.mark.variant
def test_on_mysql_the_benchmarks_own_grading_holds(monkeypatch):
    if not (program := os.environ.get("MEMPI_TEST_MYSQLD")):
        pytest.skip("needs MEMPI_TEST_MYSQLD, the path of MySQL's mysqld")
    port = listen_on_loopback("MYSQL_SETTINGS", monkeypatch)
    aliased = db_record("DELETE FROM stock AS s WHERE s.item = 'ink'", md5=md5(md5("pen's,1.50")[:5]))
    with closing(Server(program=program)) as mysql:
        save([*DB_RECORDS, aliased, db_record(f"{TOTALS} LIMIT 2", [PEN, INK], rows=SALES)], "json")
        assert outcomes(LifelongDb(".", server=borrowed(mysql))) == SOUND
        save([db_record(TOTALS, [PEN, INK, CAP, NIB], rows=SALES)], "json")
        pointed = LifelongDb(".", server=Server(f"mysql://root@127.0.0.1:{port}", "NO_PASSWORD"))
        assert verdicts(pointed, [[PEN, INK, CAP, NIB], [CAP, INK, NIB, PEN]]) == [True, False]
        with closing(Database(mysql, Table("t", [("a", "TEXT")], [["x"]]), seconds=1)) as database:
            assert "denied" in database.execute("SELECT * FROM mysql.user")[0]
            assert "out of time" in database.execute("SELECT SLEEP(99)")[0]
            assert database.execute("SELECT * FROM t") == ("[('x',)]", False)


@pytest.mark.usefixtures("mariadb")
def test_a_server_program_that_is_missing_is_named():
    with pytest.raises(MempiError, match="program=nowhere/mysqld is not a program"):
        Server(program="nowhere/mysqld").check()


@pytest.mark.parametrize(
    ("statement", "shown"),
    [
        ("SELECT * FROM mysql.user", "denied"),
        ("SELECT 1 INTO OUTFILE '{here}/leak'", "denied"),
        ("SELECT LOAD_FILE('{here}/mine')", "[(None,)]"),
        ("LOAD DATA LOCAL INFILE '{here}/mine' INTO TABLE t", "Error"),
        ("SELECT SLEEP(99)", "out of time"),
        ("SELECT * FROM seq_1_to_999999999", "output is cut"),
        ("SELECT 1; DROP TABLE t", "syntax"),
    ],
)
def test_a_statement_stays_within_its_database_and_limits(server, statement, shown):
    Path("mine").write_text("secret")
    with closing(Database(server, Table("t", [("a", "TEXT")], [["x"]]), seconds=1)) as database:
        assert shown in database.execute(statement.format(here=Path.cwd()))[0]
        assert database.execute("SELECT * FROM t") == ("[('x',)]", False)
    with server.connect() as admin, admin.cursor() as cursor:
        assert (
            cursor.execute("SHOW DATABASES LIKE 'mempi%'")
            == cursor.execute("SELECT 1 FROM mysql.user WHERE user LIKE 'mempi%'")
            == 0
        )


@pytest.mark.usefixtures("mariadb")
def test_a_server_that_dies_raises_instead_of_failing_the_episode():
    with closing(Server()) as doomed, closing(Database(doomed, Table("t", [("a", "TEXT")], []), seconds=5)) as database:
        doomed.close()
        with pytest.raises(Exception, match=r"Lost connection|gone away"):
            database.execute("SELECT 1")


@pytest.mark.usefixtures("mariadb")
def test_a_password_in_the_address_is_refused():
    with pytest.raises(MempiError, match="MYSQL_PWD"):
        Server("mysql://me:secret@127.0.0.1")


def test_comparing_answers():
    assert [READERS["size"](text) for text in ("2K", "2048", "2 kb", "lots")] == [2048, 2048, 2048, None]
    assert same_values("['b', 1]", ["1.0", "b"]) and same_values("[]", ["none"]) and same_values("1, 2", ["1, 2"])
    assert not same_values("['b']", ["1.0", "b"]) and not same_values("[1, 2]", ["1"])
    assert same_rows("('a', 1.0000001)", [["a", 1]]) and not same_rows("[(2,), (1,)]", [[1], [2]])


@given(st.lists(st.tuples(st.text(), st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False))))
def test_rows_match_themselves_as_they_are_shown(rows):
    assert same_rows(repr(rows), rows)
    assert not same_rows(repr([*rows, ("", 0)]), rows)


@pytest.mark.usefixtures("mariadb")
def test_a_server_that_the_user_points_at(monkeypatch):
    port = listen_on_loopback("SETTINGS", monkeypatch)
    save(DB_RECORDS, "json")
    with closing(Server()) as theirs, theirs.connect() as root, root.cursor() as cursor:
        cursor.execute("GRANT ALL ON *.* TO boss@localhost IDENTIFIED BY 'swordfish' WITH GRANT OPTION")
        pointed = Server(f"mysql://boss@127.0.0.1:{port}", "DB_PASSWORD")
        with pytest.raises(MempiError, match="Access denied"):
            pointed.check()
        monkeypatch.setenv("DB_PASSWORD", "swordfish")
        assert outcomes(LifelongDb(".", server=pointed)) == SOUND
