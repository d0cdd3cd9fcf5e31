"""Harbor's tasks as a suite: an episode is played in a task's environment, and then its tests give the reward."""

import json
import logging
import math
from contextlib import ExitStack, suppress
from dataclasses import replace

from mempi.errors import BrokenTaskError, require, require_extra
from mempi.utils.files import checksum
from mempi.utils.seeding import digest
from mempi_envs.base import Scene
from mempi_envs.terminal.docker import Docker
from mempi_envs.terminal.harbor.archives import contents, pack
from mempi_envs.terminal.harbor.images import TaskContainer, container_of, require_engine
from mempi_envs.terminal.harbor.recipe import Recipe, Upload, entering, exporting, recipe_of, tree
from mempi_envs.terminal.harbor.solution import solving_command
from mempi_envs.terminal.harbor.task import read_tasks
from mempi_envs.terminal.sandbox import Result, Sandbox, SandboxError, Shell
from mempi_envs.terminal.shell_env import ShellEnv, ShellSuite, ShellTask, require_set_up

log = logging.getLogger(__name__)

_MAKE_LOGS = "mkdir -p /logs/{agent,artifacts,verifier}"
# A reward that the agent left there must not count.
_RUN_TESTS = f"""rm -rf /logs/verifier/reward.{{json,txt}}; {_MAKE_LOGS}
chmod +x /tests/test.sh; /tests/test.sh >/logs/verifier/test-stdout.txt 2>&1"""
_READ_REWARD = "cd /logs/verifier; cat reward.json || cat reward.txt || { tail -c 200 test-stdout.txt; exit 1; }"


class Harbor(ShellSuite):
    """The Harbor tasks in `data_dir`. A reward of 1 or more is a success.

    `reward` names the one that counts, where the tests give several. `network` lets a Docker container have the network
    if its task asks for it.
    """

    name = "harbor"

    def __init__(
        self,
        data_dir: str,
        max_steps: int = 30,
        sandbox: Sandbox | None = None,
        reward: str = "reward",
        network: bool = False,
    ) -> None:
        self.folders = read_tasks(data_dir)
        self.reward = reward
        self.network = network
        tasks = {
            task_id: ShellTask(task.instruction, kind=task.category, missing=task.unsupported)
            for task_id, task in self.folders.items()
        }
        super().__init__(tasks, sandbox, max_steps)
        self.sandbox = self.sandbox.opened_to_programs()
        if not isinstance(self.sandbox, Docker):
            require_extra("terminal", "dockerfile_parse")
            require(not network, "env.network=true needs sandbox@env.sandbox=docker")
        for task in self.folders.values():
            hidden = not self.sandbox.shows(task.folder)
            require(hidden, f"the agent could read the tests in {task.folder}; move it out of the system's folders")

    def check(self) -> None:
        if isinstance(self.sandbox, Docker):
            require_engine()
        else:
            self.sandbox.check()

    def fingerprint(self) -> str:
        return digest(
            {
                task_id: {name: checksum(path) for name, path in tree(task.folder).items() if path.is_file()}
                for task_id, task in self.folders.items()
            }
        )

    def make_env(self) -> "HarborEnv":
        return HarborEnv(self)

    def solution(self, task_id: str) -> list[str]:
        try:
            return [solving_command(self.folders[task_id]), "finish"]
        except BrokenTaskError as error:
            log.warning("%s has no reference, so only env.screen=false keeps it: %s", task_id, error)
            return ["finish"]


class HarborEnv(ShellEnv):
    """The tests enter the sandbox only when the agent has had its last turn."""

    _suite: Harbor

    def __init__(self, suite: Harbor) -> None:
        super().__init__(suite)
        self._containers: dict[str, TaskContainer] = {}  # by task, so that each is built once

    def _open(self, task_id: str) -> Shell:
        self._folder = task = self._suite.folders[task_id]
        self._tests = pack(contents(task.folder / "tests", task.folder))
        sandbox, recipe = self._environment(task_id)
        workdir = task.workdir or recipe.workdir
        self._entering = entering(workdir, {**recipe.variables, **task.variables})
        steps = [_MAKE_LOGS, *recipe.steps]
        if not task.has_dockerfile:
            steps.append(Upload(tree(task.context), workdir))
        shell = sandbox.start()
        with ExitStack() as on_failure:
            on_failure.callback(shell.close)
            for step in steps:
                if isinstance(step, Upload):
                    require_set_up(shell.unpack(pack(step.files), step.folder))
                else:
                    require_set_up(shell.run(["bash", "-c", step], seconds=task.build_seconds))
            require_set_up(shell.run(self._typed(self._entering)))
            on_failure.pop_all()
        return shell

    def _environment(self, task_id: str) -> tuple[Sandbox, Recipe]:
        suite = self._suite
        if not isinstance(suite.sandbox, Docker):
            return suite.sandbox, recipe_of(self._folder)
        if task_id not in self._containers:
            self._containers[task_id] = container_of(self._folder, suite.sandbox, suite.network)
        container = self._containers[task_id]
        return container, Recipe(workdir=container.workdir)

    def _grade(self, scene: Scene, answer: str) -> Scene:
        try:
            reward = _read_reward(self._run_tests(), self._suite.reward)
        finally:
            self.close()
        won = reward >= 1
        # What the tests printed stays out of the feedback, from where it would reach hints.
        feedback = None if won else f"the tests gave a reward of {reward:g}"
        return replace(scene, reward=reward, won=won, lost=not won, feedback=feedback)

    def _run_tests(self) -> Result:
        assert self._shell
        if (copied := self._shell.unpack(self._tests, "/tests")).status:
            raise SandboxError(f"the tests could not be copied in: {copied.output.strip()[-200:]}")
        script = self._entering + exporting(self._folder.test_variables) + _RUN_TESTS
        if self._shell.run(["bash", "-c", script], checking=True, seconds=self._folder.test_seconds).timed_out:
            raise SandboxError("the tests ran out of time")
        return self._shell.run(["bash", "-c", _READ_REWARD], checking=True)


def _read_reward(written: Result, name: str) -> float:
    """reward.json holds numbers by name, and reward.txt one number."""
    text = " ".join(written.output.split())
    if written.status:
        raise BrokenTaskError(f"its tests wrote no reward: {text or 'they printed nothing'}")
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        rewards = json.loads(text) if text.startswith("{") else {name: text}
        if name not in rewards and len(rewards) > 1:
            raise BrokenTaskError(f"its tests give several rewards; set env.reward to one of {', '.join(rewards)}")
        reward = float(rewards.get(name, next(iter(rewards.values()), math.nan)))
        if math.isfinite(reward):
            return reward
    raise BrokenTaskError(f"its tests wrote {text[:80]!r}, which is not a reward")
