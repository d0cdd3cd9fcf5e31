import json
import runpy
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import config
from notes import NotesEnv

from mempi import MempiError
from mempi.rollout.gym.remote_suite import RemoteSuite, WorkerError
from mempi.types import Request
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.rollouts import open_scheduler
from mempi_configs.builders.suites import open_suite
from mempi_configs.keys import identity
from mempi_envs.web.replicas import pool
from mempi_envs.web.replicas.deployments import read_deployments
from mempi_envs.web.replicas.reset_command import ResetCommand, ResetError
from mempi_envs.web.replicas.suite import ReplicatedSuite
from mempi_envs.web.sites import SITES, variable_of
from mempi_train.dry_run import dry_run

STAND_IN = str(Path(__file__).parents[2] / "eval/benchmarks/webarena_stand_in.py")
# It logs each call, fails while `down-<replica>` exists, and waits while `hold` does.
RESET = f"""echo "$MEMPI_REPLICA $MEMPI_SITES" >>resets
test -e "down-$MEMPI_REPLICA" && echo no space left >&2 && exit 3
while test -e hold; do sleep 0.02; done
exec {shlex.join([sys.executable, "-S", STAND_IN, "0"])}
"""
NOTES = ["env=custom", "env._target_=notes.Notes", "env.workers=1", "agent=custom", "agent._target_=notes.Recital"]


@pytest.fixture(autouse=True)
def _no_real_sites(monkeypatch):
    for site in SITES:
        monkeypatch.delenv(variable_of(site), raising=False)
    monkeypatch.setattr(pool, "FIRST_RETRY_SECONDS", 0.2)


@pytest.fixture
def sites():
    site = runpy.run_path(STAND_IN)["Site"]
    with ExitStack() as stack:
        yield {name: {each: stack.enter_context(closing(site())) for each in ("map", "gitlab")} for name in "ab"}


def listed(sites, names="ab"):
    return [{"name": name, **{each: site.url for each, site in sites[name].items()}} for name in names]


@cache
def composed():
    return config(*NOTES, "guide.model=tiny", "memories=[none]", "rollout.retries=0", "rollout.max_steps=4")


def notes_config(replicas):
    Path("reset.sh").write_text(RESET)
    settings = deepcopy(composed())
    settings.env |= {"replicas": replicas, "reset_command": "sh reset.sh", "sites": ["map", "gitlab"]}
    return settings


def playing(replicas):
    return open_scheduler(notes_config(replicas), ["test"], SpendingMeter())


@pytest.fixture
def suite(sites):
    """With its environments in this process."""
    remote = SimpleNamespace(spec=notes_config(listed(sites)).env, workers=1, timeout=60, make_env=NotesEnv)
    return ReplicatedSuite(remote)


def resets():
    return Path("resets").read_text().splitlines() if Path("resets").exists() else []


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_no_episode_sees_anothers_change_across_crashes_and_new_workers(sites, monkeypatch):
    monkeypatch.setattr("mempi.rollout.gym.remote_suite.EPISODES_PER_WORKER", 3)
    plans = [
        "map done",
        "gitlab map gitlab done",
        "gitlab crash",
        "map map map map map",
        "done",
        "map done",
        "map done",
    ]
    with playing(listed(sites)) as scheduler:
        assert not resets()  # a rank that plays nothing must leave the sites alone
        episodes = scheduler.play([Request(str(number), plan) for number, plan in enumerate(plans)])
    assert [each.outcome for each in episodes] == ["success", "success", "fault", "failure", *["success"] * 3]
    for episode, plan in zip(episodes, plans, strict=True):
        assert episode.observation == ""
        assert {note for step in episode.steps for note in step.result.split()} == (
            set() if plan == "done" else {episode.task.id}
        )
    named = sorted(line.split(" ", 1)[1] for line in resets())
    assert named == ["map"] * 4 + ["map gitlab"] * 4  # all at the start, after the crash, and after the one on both


def test_a_reset_runs_beside_other_episodes_and_a_wait_for_it_can_be_interrupted(suite):
    with suite, ThreadPoolExecutor(1) as threads:
        first, second, third = (suite.make_env() for _ in range(3))
        first.reset()
        second.reset()
        Path("hold").touch()
        first.step("gitlab")
        first.end_lease()
        until(lambda: len(resets()) == 3)
        waiting = threads.submit(third.reset)
        until(lambda: third._lease)
        assert second.step("done")[4]["success"] and not waiting.done()
        third.close()
        assert waiting.exception()
        Path("hold").unlink()
        assert first.reset()[0]["text"] == ""


def test_a_failed_reset_is_a_fault_only_where_no_replica_is_left_and_is_tried_again(sites, caplog):
    Path("down-a").touch()
    Path("down-b").touch()
    with playing(listed(sites)) as scheduler:
        (episode,) = scheduler.play([Request("0", "done")])
        assert episode.fault and "exited with status 3: no space left" in episode.feedback
        Path("down-b").unlink()
        until(lambda: len(scheduler.suite._pool.wait_for_resets()) == 1)
        episodes = scheduler.play([Request("1", "map done"), Request("2", "done")])
        with pytest.raises(MempiError, match=r"^replica a: env.reset_command exited"):
            scheduler.suite.time_full_reset()  # as a dry run does
    assert [(each.success, each.observation) for each in episodes] == [(True, "")] * 2
    assert sites["a"]["map"].notes == ["from-an-earlier-run"] and "replica a: env.reset_command" in caplog.text


def test_two_suites_cannot_hold_the_same_replicas(suite):
    with suite, pytest.raises(MempiError, match="give each its own"), ReplicatedSuite(suite._remote):
        pass


def test_a_stopped_run_leaves_no_reset_running(suite, sites):
    Path("hold").touch()
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(KeyboardInterrupt), suite:
        suite._pool.request()
        until(lambda: len(resets()) == 2)
        started = set(psutil.Process().children(recursive=True)) - before
        raise KeyboardInterrupt
    until(lambda: not any(process.is_running() for process in started))
    assert started and sites["a"]["map"].resets == 0


def test_a_reset_that_hangs_or_leaves_a_site_down_fails(endpoint):
    (deployment,) = read_deployments([{"name": "a", "map": endpoint.site}])
    with pytest.raises(ResetError, match=r"has not returned, and its 0.1 s \(env.timeout\)"):
        ResetCommand(["sleep", "600"], deployment, 0.1).run(["map"])
    endpoint.site_status = 502
    command = ResetCommand(["true"], deployment, 0)
    command._run_command = lambda *_: None  # so that no time limit has to allow for it
    with pytest.raises(ResetError, match=r"map does not answer \(HTTP 502\) after"):
        command.run(["map"])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (None, "cannot read env.replicas=replicas.yaml"),
        ("- {name: a", "cannot read"),
        ("", "must be, or name a file that holds, a list"),
        ("a: {map: 'http://a.test'}", "a list of entries"),
        ("- {map: 'http://a.test'}", "entry 1 of env.replicas needs a name"),
        ("- {name: a}", "has no site"),
        ("- {name: a, forum: 'http://a.test'}", "'forum'; the sites are"),
        ("- {name: a, map: 'a.test:3000'}", "must be an http"),
        ("[{name: a, map: 'http://a.test'}, {name: a, map: 'http://b.test'}]", "two replicas named a"),
        ("[{name: a, map: 'http://a.test/1'}, {name: b, gitlab: 'http://A.test:80/2'}]", "which replica b has too"),
    ],
)
def test_a_bad_list_is_refused(text, told):
    if text is not None:
        Path("replicas.yaml").write_text(text)
    with pytest.raises(MempiError, match=told):
        read_deployments("replicas.yaml")


def test_only_read_only_sites_are_shared(monkeypatch):
    monkeypatch.setenv("WA_MAP", "http://map.test")
    monkeypatch.setenv("WA_REDDIT", "http://reddit.test")
    (deployment,) = read_deployments([{"name": 1, "gitlab": "http://a.test/"}])
    assert (deployment.own, deployment.shared) == ({"gitlab": "http://a.test"}, {"map": "http://map.test"})


def test_replicas_can_be_added_to_a_run_of_the_papers(monkeypatch):
    monkeypatch.setenv("WEBARENA_REPLICAS", "replicas.yaml")
    after = config("experiment=paper_webarena")
    before = asdict(after)
    del before["env"]["replicas"], before["dry_run_hours"]
    assert after.env["replicas"] == "replicas.yaml" and identity(asdict(after)) == identity(before)


def test_one_message_names_all_that_replicas_lack(second_python, sites, endpoint):
    endpoint.site_status = 503
    Path("replicas.json").write_text(json.dumps([*listed(sites, "a"), {"name": "b", "map": endpoint.site}]))
    settings = config("env=webarena", f"env.python={second_python}", "env.replicas=replicas.json")
    with pytest.raises(MempiError) as stop, open_suite(settings, ["test"], ranks=2):
        pass
    for problem in (
        "no gitlab for b",
        "no wikipedia for a, b: add it, or set WA_WIKIPEDIA",
        "map of replica b does not answer (HTTP 503)",
        "distributed.players=1",
        "118 tasks need a judge",
        "give env.reset_command",
    ):
        assert problem in str(stop.value)


def test_the_dry_run_resets_every_replica_and_warns(sites, capsys):
    settings = notes_config(listed(sites))
    settings.dry_run_hours = 1e-6
    dry_run(settings)
    said = capsys.readouterr().out
    assert "limited by the number of env.replicas" in said and "warning: the job cannot finish" in said
    assert sorted(resets()) == ["a map gitlab", "b map gitlab"]


def test_the_browser_tells_where_it_wandered_and_cannot_reach_another_replica(
    second_python, sites, endpoint, monkeypatch
):
    Path("nltk/tokenizers/punkt_tab").mkdir(parents=True)  # or BrowserGym downloads it; this task does not use it
    monkeypatch.setenv("NLTK_DATA", str(Path("nltk").resolve()))
    own, other = ({each: site.url for each, site in sites[name].items()} for name in "ab")
    own["reddit"] = endpoint.site  # which the episode does not visit
    sites["a"]["gitlab"].link = f"{other['map']}/write/stray"
    options = {"task_id": "webarena.70", "replica": {"name": "a", "addresses": own, "others": {"b": other}}}
    spec = {"_target_": "mempi_envs.web.webarena.Webarena", "replicas": listed(sites), "settle_seconds": 0}
    with closing(RemoteSuite(spec, 1, second_python)) as suite, closing(suite.make_env()) as env:
        env.reset(options=options)
        assert "note:quoted" in env.step(f"goto('{other['gitlab']}/write/quoted')")[0]["text"]
        with pytest.raises(WorkerError, match="which is replica b's"):
            env.step('click link "Onward"')
        assert env.leave() == ["map", "gitlab"]
    assert "quoted" in sites["a"]["gitlab"].notes
    assert [site.notes for site in sites["b"].values()] == [["from-an-earlier-run"]] * 2
