"""`algo.*`: Stage 2. `algo=grpo`, `paper`, `grpo_coupled` and `ppo` each choose one of these classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mempi.utils.checks import check_choice, check_range
from mempi_configs.schema.rollout import Plugin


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
    group_size: int = 8  # branches for each task
    focus: float = 0.95  # how far to favour tasks that still fail; 0 draws them evenly
    temperature: float = 1.0  # of sampled hints
    max_staleness: int = 0  # a hint may be this many updates old, so that later steps' episodes are played meanwhile
    share_repeats: bool = True  # a hint that a group has several times is played once
    search: bool = True  # where a group fails, spend what its repeats saved on the likeliest hints not yet tried
    task_sampler: Plugin = field(default_factory=dict)  # yours, in place of focus: +algo.task_sampler._target_=…
    proposers: dict[str, Any] = field(default_factory=dict)  # more hints to try: +algo.proposers.name._target_=…

    # length_weight is λ, and 0 removes the length term. A failed episode earns partial_credit of its score.
    reward: Plugin = field(
        default_factory=_plugin("mempi.objective.rewards.outcome_minus_length", length_weight=0.25, partial_credit=1.0)
    )
    advantage: Plugin = field(default_factory=dict)
    waive_length_on_failure: bool = True  # no length term in a group where every branch failed

    learning_rate: float = 3e-4  # of the adapter, or of the whole model; with 0, only the decision head learns
    decision_learning_rate: float = 2e-3  # of the decision head, where it learns by policy gradient
    final_rate_share: float = 0.3  # both rates fall linearly to this share
    detach_decision: bool = True  # False lets the decision's gradient into the backbone
    kl_weight: float = 0.002  # towards the guide that Stage 2 started from
    entropy_weight: float = 0.15  # spreads the likeliest tokens of hints that failed, so that others get tried
    imitation_weight: float = 0.1  # of SFT replay: Stage 1's loss, on as many bank hints as a step has tasks
    self_imitation_weight: float = 0.3  # of that loss on the guide's own rare successes; 0 also turns off the search
    clip: float = 0.2  # ε of the clipped surrogate
    passes: int = 1  # optimiser steps on each batch, which PPO calls epochs
    max_grad_norm: float = 1.0  # a longer gradient is scaled down to this
    micro_batch_tokens: int = 1024  # in one forward and backward pass; it changes memory, and not the result

    hint_price: float = 0.0  # the validation success that the threshold may give up to save a longest hint on each task
    validate_every: int = 10  # steps between two validations, which choose the guide to export
    save_every: int = 5  # steps between two checkpoints

    def __post_init__(self) -> None:
        check_range(self, "algo.", "steps kl_weight entropy_weight imitation_weight decision_learning_rate", 0)
        check_range(self, "algo.", "hint_price max_staleness self_imitation_weight learning_rate", 0)
        check_range(self, "algo.", "tasks_per_step group_size passes micro_batch_tokens validate_every save_every", 1)
        check_range(self, "algo.", "temperature clip max_grad_norm", 0, above=True)
        check_range(self, "algo.", "final_rate_share", 0, 1)
        check_range(self, "algo.", "focus", 0, 0.99)

    def rate_share(self, step: int, budget_share: float = 0.0) -> float:
        """The share of the learning rates that a step has, counting from 1, with that share of the budget spent."""
        progress = max((step - 1) / max(self.steps - 1, 1), budget_share)
        return 1 - (1 - self.final_rate_share) * progress

    @property
    def abstain_period(self) -> int:
        """A task's abstain branch is played once in this many visits."""
        return 1


@dataclass
class CoupledConfig(AlgoConfig):
    """Stock GRPO, with one advantage for a branch's decision and its hint."""

    built_in = "mempi_train.algorithms.coupled_grpo.CoupledGrpo"

    # scale divides by the group's standard deviation.
    advantage: Plugin = field(default_factory=_plugin("mempi.objective.advantages.coupled", scale=False))


@dataclass
class GrpoConfig(AlgoConfig):
    """Mem-π's GRPO, with separate advantages for the decision and the hint."""

    built_in = "mempi_train.algorithms.grpo.Grpo"

    # The Δ gate trains content only where speaking paid. scale divides by the group's standard deviation.
    advantage: Plugin = field(default_factory=_plugin("mempi.objective.advantages.decoupled", gate=True, scale=False))
    fit_window: int = 10  # steps whose groups the decision head is fitted to
    fit_penalty: float = 10.0  # on the squares of its weights
    decision: str = "fit"  # or policy: the paper's policy gradient
    abstain_every: int = 1  # above 1: play a task's abstain branch once in this many visits, and use its running mean

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "algo.", "fit_window fit_penalty", 0, above=True)
        check_range(self, "algo.", "group_size", 2)
        check_range(self, "algo.", "abstain_every", 1)
        check_choice("algo.decision", self.decision, ("fit", "policy"))

    @property
    def abstain_period(self) -> int:
        return self.abstain_every


@dataclass
class PaperConfig(GrpoConfig):
    """The paper's objective, with none of mempi's additions."""

    group_size: int = 4
    decision: str = "policy"
    focus: float = 0.0
    entropy_weight: float = 0.0
    imitation_weight: float = 0.0
    self_imitation_weight: float = 0.0
    share_repeats: bool = False
    search: bool = False
    waive_length_on_failure: bool = False
    reward: Plugin = field(
        default_factory=_plugin("mempi.objective.rewards.outcome_minus_length", length_weight=0.25, partial_credit=0.0)
    )


@dataclass
class PpoConfig(AlgoConfig):
    """PPO, with a linear critic."""

    built_in = "mempi_train.algorithms.ppo.Ppo"

    tasks_per_step: int = 20
    group_size: int = 1
    entropy_weight: float = 0.1
    waive_length_on_failure: bool = False  # the critic must see the same reward for the same outcome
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
