"""Mem-π's GRPO, on-policy. Its advantages, with the Δ gate, are `mempi.objective.advantages.decoupled`."""

import random
from collections.abc import Sequence

from mempi.errors import MempiError
from mempi.guide.head import LinearHead
from mempi_configs.schema import AlgoConfig, GrpoConfig
from mempi_train.algorithms.coupled_grpo import CoupledGrpo
from mempi_train.algorithms.fitted_heads import DecisionFit
from mempi_train.rl.groups import Group


class Grpo(CoupledGrpo):
    """Each group has one branch that abstains, so that it measures Δ: what abstaining earns over speaking."""

    config: GrpoConfig
    samples_decisions = False

    def setup(self, config: AlgoConfig, decision_head: LinearHead) -> None:
        if not isinstance(config, GrpoConfig):
            raise MempiError(f"{type(self).__name__} builds on Grpo, so it needs algo=grpo")
        super().setup(config, decision_head)
        self.decision_is_fitted = config.decision == "fit"
        if self.decision_is_fitted:
            self.fits["decision"] = DecisionFit(decision_head, config.fit_window, config.fit_penalty)

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        return [False] + [True] * (self.config.group_size - 1)

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        # Faults can leave a group with nothing to compare.
        groups = super().advantages([group for group in groups if group.delta is not None])
        for group in groups if self.config.imitate_only else ():
            for branch in group.branches:
                branch.content_advantages = [0.0] * len(branch.ids)
        return groups

    def after_update(self, groups: Sequence[Group], step: int) -> None:
        if fit := self.fits.get("decision"):
            fit.add(step, [group.features for group in groups], [group.delta or 0.0 for group in groups])
            fit.refit()
