"""Gymnasium environments and their task suites. Importing this package registers them under `mempi/`."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

import gymnasium

__all__: list[str] = []

_SUITES = {
    "Terminal": "terminal.chores:Chores",
    "AgentBenchOS": "terminal.agentbench:AgentbenchOs",
    "AgentBenchDB": "terminal.agentbench:AgentbenchDb",
    "LifelongOS": "terminal.lifelong:LifelongOs",
    "LifelongDB": "terminal.lifelong:LifelongDb",
    "Harbor": "terminal.harbor.suite:Harbor",
    "MiniWoB": "web.miniwob:Miniwob",
    "WebArena": "web.webarena:Webarena",
    "WorkArena": "web.workarena:Workarena",
    "Compose": "text.compose:Compose",
    "TextWorldChallenge": "text.challenges:Challenge",
    "TextWorldExpress": "text.express:TextworldExpress",
    "Crafter": "crafter.suite:Crafter",
    "Drift": "text.drift:Drift",
    "Rubric": "writing.rubric:Rubric",
    "ReviewLengths": "writing.review_lengths:ReviewLengths",
    "HumanEval": "reasoning.humaneval:HumanEval",
    "Math": "reasoning.mathematics:Math",
    "HotpotQA": "reasoning.hotpotqa:HotpotQa",
}


def _make_env(suite: str, /, **options: Any) -> Any:
    return resolve_name(f"mempi_envs.{suite}")(**options).make_env()


gymnasium.register("mempi/Errands-v0", "mempi_envs.text.errands:ErrandsEnv")
gymnasium.register("mempi/ALFWorld-v0", "mempi_envs.text.alfworld:AlfworldEnv")
gymnasium.register("mempi/TextWorld-v0", "mempi_envs.text.textworld:TextworldEnv")
for _name, _suite in _SUITES.items():
    gymnasium.register(f"mempi/{_name}-v0", partial(_make_env, _suite), nondeterministic=_name.endswith("Arena"))
