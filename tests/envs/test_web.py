import io
import json
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from endpoints import refused, said
from helpers import evaluated
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mempi import MempiError
from mempi.rollout.gym.remote_suite import RemoteSuite, WorkerError
from mempi_envs.web import page
from mempi_envs.web.actions import checked_call
from mempi_envs.web.webarena import SITES, cut

MINIWOB = {"_target_": "mempi_envs.web.miniwob.Miniwob", "tasks": [], "max_steps": 9, "screenshot": True}
WEBARENA = {"_target_": "mempi_envs.web.webarena.Webarena"}


@pytest.fixture(scope="module")
def miniwob(browser):
    with closing(RemoteSuite(MINIWOB, 1)) as suite:
        suite.close()
        with closing(suite.make_env()) as env:
            yield env


def start(env, task_id):
    return env.reset(options={"task_id": task_id})[0]


@pytest.mark.parametrize(
    ("task", "plan"),
    [
        ("click-button", ['click button "{}"']),
        ("click-link", ['click item "{}"']),
        ("enter-text", ['type "{}" in textbox', 'click button "Submit"']),
        ("choose-list", ['select "{}"', 'click button "Submit"']),
    ],
)
def test_miniwob_is_solved_by_its_candidate_actions(miniwob, task, plan):
    seen = start(miniwob, f"{task}/1")
    goal = seen["goal"]
    wanted = goal.split('"')[1] if '"' in goal else goal.removeprefix("Select ").split(" from")[0]
    assert "InlineTextBox" not in seen["text"]
    for action in plan:
        assert action.format(wanted) in seen["actions"]
        seen, _, _, _, info = miniwob.step(action.format(wanted))
    assert info["success"]


def test_a_task_starts_the_same_every_time(miniwob):
    first, other, again = (start(miniwob, f"click-button/{seed}") for seed in (0, 2, 0))
    assert first["text"] == again["text"] != other["text"]
    assert len(Image.open(io.BytesIO(first["screenshot"])).getcolors(2**24)) > 2


def test_bad_actions_are_told_and_calls_work(miniwob):
    field = start(miniwob, "enter-text/0")["text"].split("]")[0].strip("[ ")
    for action, told, understood in [("dance", "Give one action", False), ("click('999')", "action failed", True)]:
        seen, _, ended, _, info = miniwob.step(action)
        assert told in seen["text"] and not ended and info["understood"] == understood
    assert "value='a \"b\" (c)'" in miniwob.step(f"fill('{field}', value='a \"b\" (c)')")[0]["text"]


@pytest.mark.usefixtures("browser")
def test_a_killed_browser_raises_instead_of_failing_the_episode():
    with closing(RemoteSuite(MINIWOB, 1)) as suite, closing(suite.make_env()) as env:
        action = start(env, "click-button/0")["actions"][0]
        family = psutil.Process(env._worker._supervisor.process.pid).children(recursive=True)
        # Debian starts the headless shell from a script, which has the same arguments.
        for process in [process for process in family if "--remote-debugging-pipe" in " ".join(process.cmdline())]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with pytest.raises(WorkerError, match="closed"):
            env.step(action)
    assert not any(process.is_running() for process in family)


@pytest.mark.usefixtures("browser")
def test_gymnasium_accepts_miniwob():
    program = "import gymnasium, mempi_envs; from gymnasium.utils.env_checker import check_env\n"
    subprocess.run(
        [sys.executable, "-c", program + "check_env(gymnasium.make('mempi/MiniWoB-v0').unwrapped)"], check=True
    )


@pytest.mark.parametrize(
    "action",
    [
        "upload_file('1', 'notes.txt')",
        "goto('file:///notes.txt')",
        "goto(url='http://site.test@other.test/')",
        "click(open('notes.txt').read())",
        "click('1'); click('2')",
        "page.evaluate('1')",
        "(" * 9999,
        "",
    ],
)
def test_an_action_reaches_neither_python_nor_the_hosts_files(action):
    assert checked_call("goto('http://site.test/a')", ["http://site.test/"])
    with pytest.raises(ValueError, match=r"Give one action|not on this task's sites"):
        checked_call(action, ["http://site.test/"])


NODES = st.builds(
    page.Node, st.integers(0, 20), st.sampled_from(["text", "button"]), st.text(), st.just("1"), visible=st.booleans()
)


@given(st.lists(NODES, max_size=40), st.integers(20, 200))
def test_a_pruned_page_fits_its_budget_and_keeps_its_order(nodes, budget):
    kept = page.prune(nodes, budget)
    assert page.estimate_tokens(page.render(kept, len(kept) == len(nodes))) <= budget
    remaining = iter(nodes)
    assert all(node in remaining for node in kept)


def test_pruning_keeps_the_controls_on_screen():
    prose, hidden = [page.Node(0, "text", "words " * 9)] * 9, page.Node(0, "button", "Far", "1", visible=False)
    assert page.prune([hidden, *prose, near := page.Node(0, "button", "Near", "2")], 25) == [near]


def test_miniwob_under_a_second_interpreter(second_python):
    assert subprocess.run([second_python, "-c", "import torch"], capture_output=True, check=False).returncode
    options = "env.tasks=[click-test]", "env.seeds=4", "agent=idle", "agent.action='click button \"Click Me!\"'"
    assert evaluated("env=miniwob", f"env.python={second_python}", *options)["results"][0]["success"] == 1


def test_webarenas_splits(second_python, data):
    with closing(RemoteSuite(WEBARENA, 1, second_python)) as suite:
        splits = {split: suite.task_ids(split) for split in ("train", "validation", "test")}
    tasks = {f"webarena.{task['task_id']}": task for task in json.loads((data / "webarena/test.raw.json").read_text())}
    assert splits == cut(tasks, "task")
    assert (len(splits["train"] + splits["validation"]), len(splits["test"])) == (647, 165)
    templates = [{tasks[each]["intent_template_id"] for each in ids} for ids in cut(tasks, "template").values()]
    assert sum(map(len, templates)) == len(set.union(*templates)) == 190


@pytest.fixture
def no_sites(monkeypatch):
    for name in [f"WA_{site.upper()}" for site in SITES] + [
        "SNOW_INSTANCE_URL",
        "SNOW_INSTANCE_UNAME",
        "SNOW_INSTANCE_PWD",
    ]:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.usefixtures("no_sites")
def test_webarena_names_all_that_is_missing(second_python, endpoint, monkeypatch):
    monkeypatch.setenv("WA_MAP", endpoint.site)
    endpoint.site_status = 503
    with pytest.raises(MempiError) as stop:
        evaluated("env=webarena", f"env.python={second_python}", "agent=idle", "env.workers=2")
    for problem in (
        "WA_GITLAB is not set",
        "WA_MAP does not answer (HTTP 503)",
        "118 tasks need a judge",
        "reset_command",
        "workers=1",
    ):
        assert problem in str(stop.value)


@pytest.mark.usefixtures("no_sites")
def test_webarenas_validators_with_a_stand_in_site_and_judge(second_python, endpoint, monkeypatch):
    Path("nltk/tokenizers/punkt_tab").mkdir(parents=True)  # or BrowserGym downloads it; these tasks do not use it
    monkeypatch.setenv("NLTK_DATA", str(Path("nltk").resolve()))
    monkeypatch.setenv("WA_MAP", endpoint.site)
    judge = {"_target_": "mempi.llm.endpoint.Endpoint", "model": "judge", "base_url": endpoint.url, "retries": 0}
    spec = {**WEBARENA, "sites": ["map"], "judge": judge, "reset_command": "sh -c 'echo >>resets'", "settle_seconds": 0}
    with closing(RemoteSuite(spec, 1, second_python)) as suite, closing(suite.make_env()) as env:
        suite.check()

        def answer(verdict):
            assert "heading 'Welcome'" in start(env, "webarena.16")["text"]
            endpoint.script = [verdict, verdict]  # the task has two reference answers
            return env.step("send_msg_to_user('two minutes')")[4]["success"]

        assert answer(said("Correct.")) and not answer(said("Incorrect."))
        assert {body["model"] for body in endpoint.requests} == {"judge"}
        for broken in (said("Bananas."), refused(500)):
            with pytest.raises(WorkerError, match=r"no verdict|HTTP 500"):
                answer(broken)
        endpoint.site_status = 502
        with pytest.raises(WorkerError, match="WA_MAP does not answer"):
            answer(said("Incorrect."))
    assert len(Path("resets").read_text()) == 5


@pytest.mark.usefixtures("no_sites", "browser")
def test_workarenas_tasks_load_and_its_settings_are_named(monkeypatch):
    monkeypatch.setenv("SNOW_INSTANCE_UNAME", "admin")  # with none of the three, it would ask the Hub for its pool
    with closing(RemoteSuite({"_target_": "mempi_envs.web.workarena.Workarena"}, 1)) as suite:
        assert [len(suite.task_ids(split)) for split in ("train", "validation", "test")] == [33 * 12, 33 * 3, 33 * 5]
        assert suite.kind("create-user/0") == "form"
        with pytest.raises(MempiError, match="set SNOW_INSTANCE_URL, SNOW_INSTANCE_PWD, or unset"):
            suite.check()
