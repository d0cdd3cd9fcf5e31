"""WebArena's 812 tasks on self-hosted sites, with BrowserGym's set-up and validators."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.resources import files
from typing import Any

from mempi.errors import MempiError, first_line, require
from mempi.rollout.faults import FaultError
from mempi.types import LanguageModel
from mempi.utils.seeding import digest
from mempi_envs.web.env import WebEnv, WebOptions, WebSuite
from mempi_envs.web.hosted import ResetHook, outage
from mempi_envs.web.replicas.browser_env import ReplicaEnv
from mempi_envs.web.sites import NOT_HOSTED, NOT_READY, SITES, addresses_in_environment, variable_of

TEST_TASKS = 165
VALIDATION_TASKS = 65
VERDICTS = ("correct", "same", "different")
NO_ANSWER = "whatever"  # what BrowserGym has graded after every step until the agent answers


class Webarena(WebSuite):
    """WebArena, on the sites that the `WA_*` variables point at.

    `sites` keeps the tasks that need no others. `split_by="template"` keeps a template's tasks in one split. `judge`
    grades free-text answers, and `judged_tasks=False` leaves those tasks out. `reset_command` restores the sites
    between episodes; without it, `allow_shared_state` must accept that episodes see each other's changes.
    `replicas` lists several deployments of the sites, or names a file that does, and each plays one episode at a time.
    """

    name = "webarena"
    incidental_options = ("replicas",)
    deterministic = False
    slow_mo = 1000  # as its tasks ask: a login closes its tab right after the click

    def __init__(
        self,
        split_by: str = "task",
        sites: Sequence[str] = (),
        judge: LanguageModel | None = None,
        judged_tasks: bool = True,
        reset_command: str | None = None,
        allow_shared_state: bool = False,
        workers: int = 1,
        max_steps: int = 30,
        max_tokens: int = 4000,
        screenshot: bool = False,
        settle_seconds: float = 1.5,
        browser: str | None = None,
        replicas: str | Sequence[Mapping[str, str]] | None = None,
    ) -> None:
        require(split_by in ("task", "template"), f"env.split_by must be task or template, not {split_by!r}")
        require(set(sites) <= set(SITES), f"env.sites must be among {', '.join(SITES)}, not {sites}")
        self._judge = judge
        self._replicated = bool(replicas)
        self._hook = ResetHook(None if replicas else reset_command)  # the driver resets replicas
        self._resets = bool(self._hook or (replicas and reset_command and reset_command.strip()))
        self._shared = allow_shared_state
        self._workers = workers
        listed = {f"webarena.{task['task_id']}": task for task in _read_tasks()}
        self._tasks = {
            task_id: task
            for task_id, task in listed.items()
            if set(task["sites"]) <= set(sites or SITES) and (judged_tasks or not _needs_judge(task))
        }
        splits = {split: [i for i in ids if i in self._tasks] for split, ids in cut(listed, split_by).items()}
        self._replica = ""
        self._addresses = addresses_in_environment()
        self.sites = list(self._addresses.values())
        super().__init__(splits, WebOptions(max_steps, max_tokens, screenshot, settle_seconds, browser))

    @staticmethod
    def wrap_remote(remote: Any, ranks: int) -> AbstractContextManager[Any]:
        """The driver's view of this suite, given the proxy for its workers and the number of ranks that play."""
        from mempi_envs.web.replicas.suite import ReplicatedSuite  # a worker's interpreter lacks what it imports

        return ReplicatedSuite(remote, ranks) if remote.spec.get("replicas") else nullcontext(remote)

    def make_env(self) -> WebEnv:
        return ReplicaEnv(self) if self._replicated else WebEnv(self)

    def use_replica(self, name: str, addresses: Mapping[str, str]) -> None:
        """Plays on these sites in place of the variables'. WebArena keeps those of a process's first task for good."""
        self._replica = name
        self._addresses = dict(addresses)
        self.sites = list(addresses.values())

    def sites_of(self, task_id: str) -> list[str]:
        """The sites that the task needs."""
        return list(self._tasks[task_id]["sites"])

    def kind(self, task_id: str) -> str:
        return "+".join(sorted(self.sites_of(task_id)))

    def check(self) -> None:
        used = [site for site in SITES if any(site in task["sites"] for task in self._tasks.values())]
        if self._replicated:  # the driver checks their sites
            used = []
        problems = [f"{variable_of(site)} is not set" for site in used if site not in self._addresses]
        problems += self._outages([site for site in used if site in self._addresses]) + self._judge_problems()
        if not (self._resets or self._shared):
            problems.append(
                "episodes would see each other's changes: give env.reset_command, or env.allow_shared_state=true"
            )
        if self._workers > 1 and not self._replicated and (self._hook or not self._shared):
            problems.append(
                "workers share the sites, and one's reset would hit another's episode: "
                "use env.workers=1 or env.replicas, and on several ranks distributed.players=1"
            )
        require(not problems, "\n- ".join([NOT_READY, *problems]))
        try:
            self.task(next(iter(self._tasks)))
        except (ImportError, OSError, ValueError) as error:
            needs = "its first import downloads NLTK's punkt_tab"
            raise MempiError(f"cannot load browsergym.webarena ({needs}): {first_line(error)}") from error
        super().check()

    def task(self, task_id: str) -> tuple[Callable[..., Any], int]:
        """Also points BrowserGym at the sites, through the process's environment, and at this suite's judge."""
        for site in SITES:  # BrowserGym wants all seven, and takes "todo" for a site that is not hosted
            os.environ[site.upper()] = os.environ[variable_of(site)] = self._addresses.get(site, NOT_HOSTED)
        from browsergym.webarena.task import GenericWebArenaTask
        from webarena.evaluation_harness import helper_functions

        helper_functions.generate_from_openai_chat_completion = self._ask_judge
        return partial(GenericWebArenaTask, task_id=self._tasks[task_id]["task_id"]), 0

    def restore(self) -> None:
        self._hook.run()

    def confirm_failure(self, task_id: str) -> None:
        if down := self._outages(self.sites_of(task_id)):
            raise ConnectionError(down[0])

    def _outages(self, sites: Sequence[str]) -> list[str]:
        down = {site: why for site in sites if (why := outage(self._addresses.get(site, "")))}
        return [f"{self._label(site)} does not answer ({why})" for site, why in down.items()]

    def _label(self, site: str) -> str:
        return f"{site} of replica {self._replica}" if self._replica else variable_of(site)

    def _judge_problems(self) -> list[str]:
        judged = sum(map(_needs_judge, self._tasks.values()))
        if not judged:
            return []
        if self._judge is None:
            return [f"{judged} tasks need a judge: add +endpoint@env.judge=openai, or set env.judged_tasks=false"]
        try:
            self._judge.complete([[{"role": "user", "content": "Reply with the word correct."}]], max_tokens=8)
        except Exception as error:
            return [f"env.judge does not answer ({first_line(error)})"]
        return []

    def _ask_judge(self, messages: Sequence[Mapping[str, str]], max_tokens: int, **_: Any) -> str:
        """BrowserGym scores a reply with no verdict as 0; here it is a fault."""
        if any(f"{field}: {NO_ANSWER}\n" in messages[-1]["content"] for field in ("answer", "reason")):
            return "incorrect, different"
        assert self._judge
        reply = self._judge.complete([messages], max_tokens=max_tokens)[0].text
        verdicts = VERDICTS[1:] if "unachievable reason:" in messages[-1]["content"] else VERDICTS[:1]
        if not any(verdict in reply.lower() for verdict in verdicts):
            raise FaultError(f"the judge gave no verdict: {reply[:80]!r}", "outage")
        return reply


def cut(tasks: Mapping[str, Mapping[str, Any]], split_by: str) -> dict[str, list[str]]:
    """Fills test, then validation, in the order of a hash, with single tasks or with whole templates."""
    groups = defaultdict(list)
    for task_id, task in tasks.items():
        groups[task["intent_template_id"] if split_by == "template" else task_id].append(task_id)
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    room = {"test": TEST_TASKS, "validation": VALIDATION_TASKS, "train": len(tasks)}
    for key in sorted(groups, key=digest):
        splits[next(name for name in room if len(splits[name]) + len(groups[key]) <= room[name])] += groups[key]
    return splits


def _read_tasks() -> list[dict[str, Any]]:
    try:
        return list(json.loads(files("webarena").joinpath("test.raw.json").read_bytes()))
    except (ImportError, OSError) as error:
        raise MempiError(
            "browsergym-webarena is not installed, and cannot be installed beside mempi. In the mempi checkout, run "
            "`make webarena`, then give env.python=.venv-webarena/bin/python"
        ) from error


def _needs_judge(task: Mapping[str, Any]) -> bool:
    return "fuzzy_match" in (task["eval"].get("reference_answers") or {})
