"""How episodes are played: `rollout.*`, `spending.*`, `max_tasks.*` and the hosting keys of `env`."""

import re
from dataclasses import dataclass
from typing import Any

from mempi.errors import require
from mempi.utils.checks import check_choice, check_range

Plugin = dict[str, Any]  # `_target_` and its arguments
COLLECT_SOURCES = ("explore", "reference", "auto")


@dataclass
class RolloutConfig:
    """`rollout.*`"""

    incidental_options = ("batch_size", "retries", "max_fault_share", "timeout", "executor", "ray_address")

    batch_size: int = 32  # episodes in play at once
    max_steps: int | None = None  # a step limit on top of the environment's own
    retries: int = 2  # of an episode that ends in a fault
    max_fault_share: float = 0.2  # more faults than this stop the run
    ask_every: int | None = None  # also ask the memory after every this many steps
    ask_after_error: bool = False  # and after an action that went wrong
    timeout: float | None = 900.0  # seconds in which your own agent must answer a batch of turns; None: no limit
    executor: str = "local"  # or ray: environments, or your function or command, run on the nodes of a Ray cluster
    ray_address: str | None = None  # the cluster's head, as host:port; None: Ray is started on this machine

    def __post_init__(self) -> None:
        check_range(self, "rollout.", "batch_size max_steps ask_every", 1)
        check_range(self, "rollout.", "retries", 0)
        check_range(self, "rollout.", "max_fault_share", 0, 1)
        check_range(self, "rollout.", "timeout", 0, above=True)
        check_choice("rollout.executor", self.executor, ("local", "ray"))
        if self.ray_address is not None:
            require(self.executor == "ray", "rollout.ray_address needs rollout.executor=ray")
            found = re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", self.ray_address)
            require(
                found and 0 < int(found[1]) < 2**16,
                f"rollout.ray_address must be the head's host:port, such as node1:6379, not {self.ray_address!r}",
            )


@dataclass
class SpendingConfig:
    """`spending.*`: the budget, over the whole life of a run's folder. The run is planned to end within it."""

    incidental_options = ("max_cost", "max_tokens")

    max_episodes: int | None = None  # of the agent, retries and the comparison included
    max_cost: float | None = None  # in the currency of the endpoints' prices
    max_tokens: int | None = None  # read and written, at all endpoints together

    def __post_init__(self) -> None:
        check_range(self, "spending.", "max_episodes max_cost max_tokens", 0, above=True)


@dataclass
class Hosting:
    """The keys of an environment's config that say how it is run; the others are the suite's own."""

    incidental_options = ("workers", "python", "timeout", "remember_steps")

    workers: int = 0
    python: str | None = None
    timeout: float = 120.0
    weight: float = 1.0
    screen: bool = True
    remember_steps: bool = False
    collect_source: str = "explore"
    guide_tokens: int | None = None  # the default of guide.prompt.max_prompt_tokens, where tasks are long

    def __post_init__(self) -> None:
        check_choice("env.collect_source", self.collect_source, COLLECT_SOURCES)
        check_range(self, "env.", "workers", 0, 1024)
        check_range(self, "env.", "timeout weight", 0, above=True)


@dataclass
class TaskLimits:
    """`max_tasks.*`: play a fixed sample of each split."""

    train: int | None = None  # None: all of them
    validation: int | None = None  # likewise
    test: int | None = None  # likewise

    def __post_init__(self) -> None:
        check_range(self, "max_tasks.", "train validation test", 1)
