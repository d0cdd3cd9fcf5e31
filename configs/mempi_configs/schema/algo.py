"""`algo.*`: Stage 2. `algo=grpo`, `paper`, `grpo_coupled` and `ppo` each choose one of these classes."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mempi.utils.checks import check_choice, check_range
from mempi_configs.schema.rollout import Plugin

log = logging.getLogger(__name__)

ON_POLICY_OPTIONS = (
    *("share_repeats", "decision_learning_rate", "detach_decision", "kl_weight", "entropy_weight"),
    *("clip", "passes", "fit_window"),
)


def _plugin(target: str, **options: Any) -> Callable[[], Plugin]:
    return lambda: {"_target_": target, **options}


@dataclass
class AlgoConfig:
    """What every algorithm has."""

    built_in: ClassVar[str]  # the algorithm where `_target_` is None

    _target_: str | None = None  # your own subclass of mempi_train.Algorithm
    options: dict[str, Any] = field(default_factory=dict)  # for its constructor; +algo.name=value adds one

    steps: int = 30  # unless you set it, spending.max_episodes decides; raise either to go on from a finished run
    tasks_per_step: int = 8  # each gives one group
    group_size: int = 8  # the most episodes that a task gets in one step
    temperature: float = 1.0  # of sampled hints
    max_staleness: int = 0  # a hint may be this many updates old, so that later steps' episodes are played meanwhile
    hindsight: bool = False  # the hinter reads Stage 2's episodes too, so the bank grows
    task_sampler: Plugin = field(default_factory=dict)  # yours: +algo.task_sampler._target_=…
    proposers: dict[str, Any] = field(default_factory=dict)  # more hints to try: +algo.proposers.name._target_=…

    # length_weight is λ, and 0 removes the length term. A failed episode earns partial_credit of its score.
    reward: Plugin = field(
        default_factory=_plugin("mempi.objective.rewards.outcome_minus_length", length_weight=0.25, partial_credit=1.0)
    )
    advantage: Plugin = field(default_factory=dict)

    learning_rate: float = 3e-4  # of the adapter, or of the whole model; with 0, only the decision head learns
    final_rate_share: float = 0.3  # the rates fall linearly to this share
    max_grad_norm: float = 1.0  # a longer gradient is scaled down to this
    micro_batch_tokens: int = 1024  # in one forward and backward pass; it changes memory, and not the result

    share_repeats: bool = True  # on-policy: a hint that a group has several times is played once
    decision_learning_rate: float = 2e-3  # on-policy: of the decision head, where it learns by policy gradient
    detach_decision: bool = True  # on-policy: False lets the decision's gradient into the backbone
    kl_weight: float = 0.002  # on-policy: towards the guide that Stage 2 started from
    entropy_weight: float = 0.15  # on-policy: spreads the likeliest tokens of hints that failed
    imitation_weight: float = 0.1  # on-policy: of Stage 1's loss on a few bank hints; with 0, Stage 2 needs no bank
    clip: float = 0.2  # on-policy: ε of the clipped surrogate
    passes: int = 1  # on-policy: optimiser steps on each batch, which PPO calls epochs

    hint_price: float = 0.0  # the validation success that the threshold may give up to save a longest hint on each task
    validate_every: int = 10  # steps between two validations, which choose the guide to export
    save_every: int = 5  # steps between two checkpoints

    def __post_init__(self) -> None:
        check_range(self, "algo.", "steps kl_weight entropy_weight imitation_weight decision_learning_rate", 0)
        check_range(self, "algo.", "hint_price max_staleness learning_rate", 0)
        check_range(self, "algo.", "tasks_per_step group_size passes micro_batch_tokens validate_every save_every", 1)
        check_range(self, "algo.", "temperature clip max_grad_norm", 0, above=True)
        check_range(self, "algo.", "final_rate_share", 0, 1)

    def progress(self, step: int, budget_share: float = 0.0) -> float:
        """How far Stage 2 is, from 0 to 1, at a step that counts from 1 and with that share of its budget spent."""
        return max((step - 1) / max(self.steps - 1, 1), budget_share)

    def rate_share(self, progress: float) -> float:
        """The share of the learning rates that is left by then."""
        return 1 - (1 - self.final_rate_share) * progress

    @property
    def hints_for_a_task(self) -> int:
        """The most that the guide writes in one step."""
        return self.group_size

    @property
    def learns_from_table(self) -> bool:
        """Whether this is the default learner, and not an on-policy algorithm."""
        return False

    def settle(self, given: Collection[str]) -> None:
        """Sets the defaults that depend on other options. `given` has the names of those that the user set."""


@dataclass
class CoupledConfig(AlgoConfig):
    """Stock GRPO, with one advantage for a branch's decision and its hint."""

    built_in = "mempi_train.algorithms.coupled_grpo.CoupledGrpo"

    # scale divides by the group's standard deviation.
    advantage: Plugin = field(default_factory=_plugin("mempi.objective.advantages.coupled", scale=False))


@dataclass
class GrpoConfig(AlgoConfig):
    """Mem-π's GRPO, with the decision and the hint apart. By default, a task's group is all that is known of it."""

    built_in = "mempi_train.algorithms.grpo.Grpo"

    on_policy: bool = False  # train on each step's fresh groups alone, as an algorithm or advantage of your own does
    tasks_per_step: int = 48  # each gives one group; on-policy, 8
    group_size: int = 1  # the most episodes for a task in one step, unless the tasks are few; on-policy, 8
    samples: int = 2  # hints that the guide writes for each of a step's tasks, as candidates
    learning_rate: float = (
        1e-3  # of the adapter or the whole model; with 0, only the decision head learns; on-policy, 3e-4
    )
    replay_updates: int = 8  # optimiser steps in an average step, on all tasks played; more under a small budget
    replay_batch_size: int = 8  # tasks in each of those
    hindsight: bool = True  # the hinter reads Stage 2's episodes too, so the bank grows; on-policy, False
    search: bool = True  # where the guide only repeats hints that have failed, a beam search adds candidates
    imitate_only: bool = False  # a control: teach the hints of successes, and let no reward into the loss
    fit_penalty: float = 10.0  # on the squares of the decision head's weights

    # On-policy. The Δ gate trains content only where speaking paid. scale divides by the group's standard deviation.
    advantage: Plugin = field(default_factory=_plugin("mempi.objective.advantages.decoupled", gate=True, scale=False))
    fit_window: int = 10  # on-policy: steps whose groups the decision head is fitted to
    decision: str = "fit"  # or policy: the paper's policy gradient, which is on-policy

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "algo.", "fit_window fit_penalty", 0, above=True)
        check_range(self, "algo.", "samples replay_updates replay_batch_size", 1)
        check_choice("algo.decision", self.decision, ("fit", "policy"))

    @property
    def learns_from_table(self) -> bool:
        has_own_objective = self._target_ or self.advantage != GrpoConfig().advantage
        # A guide whose hints are frozen must play those, and not the critic's.
        return not (self.on_policy or has_own_objective or self.decision == "policy" or not self.learning_rate)

    @property
    def hints_for_a_task(self) -> int:
        return self.samples if self.learns_from_table else self.group_size

    def settle(self, given: Collection[str]) -> None:
        if self.learns_from_table:
            for name in ON_POLICY_OPTIONS:
                if getattr(self, name) != getattr(GrpoConfig, name):
                    log.warning("algo.%s has no effect on the default learner; algo.on_policy=true would use it", name)
            return
        for name in ("tasks_per_step", "group_size", "learning_rate", "hindsight"):
            if name not in given and getattr(self, name) == getattr(GrpoConfig, name):
                setattr(self, name, getattr(AlgoConfig, name))
        check_range(self, "algo.", "group_size", 2)  # one branch abstains


@dataclass
class PaperConfig(GrpoConfig):
    """The paper's objective, with none of mempi's additions."""

    on_policy: bool = True
    tasks_per_step: int = 8
    group_size: int = 4
    learning_rate: float = 3e-4
    hindsight: bool = False
    decision: str = "policy"
    entropy_weight: float = 0.0
    imitation_weight: float = 0.0
    share_repeats: bool = False
    reward: Plugin = field(
        default_factory=_plugin("mempi.objective.rewards.outcome_minus_length", length_weight=0.25, partial_credit=0.0)
    )

    def settle(self, given: Collection[str]) -> None:
        """Its defaults are on-policy already."""
        check_range(self, "algo.", "group_size", 2)


@dataclass
class PpoConfig(AlgoConfig):
    """PPO, with a linear critic."""

    built_in = "mempi_train.algorithms.ppo.Ppo"

    tasks_per_step: int = 20
    group_size: int = 1
    hindsight: bool = True
    replayed_tasks: int = (
        20  # each step also trains on all the episodes of this many earlier tasks; 0: on fresh ones alone
    )
    entropy_weight: float = 0.1
    advantage: Plugin = field(default_factory=_plugin("mempi.objective.advantages.gae", trace_decay=0.95))
    fit_window: int = 10  # steps whose episodes the critic is fitted to
    fit_penalty: float = 1000.0  # on the squares of its weights
    gate: bool = True  # train content only where the critic expects speaking to pay
    decision_floor: float = 0.1  # each decision is tried at least this often
    fit_decision: bool = True  # fit the decision head to the same window; False trains it by policy gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "algo.", "fit_window fit_penalty", 0, above=True)
        check_range(self, "algo.", "decision_floor", 0, 0.5)
        check_range(self, "algo.", "replayed_tasks", 0)

    def settle(self, given: Collection[str]) -> None:
        if self._target_:  # an algorithm of your own gets fresh groups
            self.replayed_tasks = self.replayed_tasks if "replayed_tasks" in given else 0
            self.hindsight = self.hindsight and "hindsight" in given
