"""The algorithms. They differ in which branches they play and how they credit them; the update is the same."""

import random
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from mempi.guide.head import LinearHead
from mempi.objective.advantages import GroupAdvantage
from mempi_configs.plugins import bind
from mempi_configs.schema import AlgoConfig, CoupledConfig, GrpoConfig, PpoConfig
from mempi_train.reinforce.groups import Group
from mempi_train.reinforce.recent import DecisionFit, RecentFit


class Algorithm(Protocol):
    fits: dict[str, RecentFit]  # saved with each checkpoint

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        """Whether each branch of a group speaks."""

    def credit(self, groups: Sequence[Group]) -> list[Group]:
        """Sets the branches' advantages, and returns the groups to train on."""

    def learn(self, groups: Sequence[Group], step: int) -> None:
        """Refits what is not trained by gradient."""


class CoupledGrpo:
    def __init__(self, config: GrpoConfig | CoupledConfig) -> None:
        self.fits: dict[str, RecentFit] = {}
        self._size = config.group_size
        self._advantage: GroupAdvantage = bind("algo.advantage", config.advantage)

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        return [rng.random() < speak_probability for _ in range(self._size)]

    def credit(self, groups: Sequence[Group]) -> list[Group]:
        for group in groups:
            found = self._advantage(group.rewards, group.spoke)
            for branch, decision, content in zip(group.branches, found.decision, found.content, strict=True):
                branch.decision_advantage = decision
                branch.content_advantages = [content] * len(branch.ids)
        return list(groups)

    def learn(self, groups: Sequence[Group], step: int) -> None:
        for fit in self.fits.values():
            fit.add(step, [group.features for group in groups], [group.delta or 0.0 for group in groups])
            fit.refit()


class Grpo(CoupledGrpo):
    def __init__(self, config: GrpoConfig, head: LinearHead) -> None:
        super().__init__(config)
        if config.fits_decision:
            self.fits["decision"] = DecisionFit(head, config.fit_window, config.fit_penalty)

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        return [False] + [True] * (self._size - 1)

    def credit(self, groups: Sequence[Group]) -> list[Group]:
        # Faults can leave a group with nothing to compare.
        return super().credit([group for group in groups if group.delta is not None])


class Ppo:
    def __init__(self, config: PpoConfig, head: LinearHead) -> None:
        self._config = config
        self._advantage: Callable[[float, Sequence[float]], list[float]] = bind("algo.advantage", config.advantage)
        self.fits = {
            name: RecentFit(LinearHead(len(head.weight)), config.fit_window, config.fit_penalty)
            for name in ("abstain", "speak", "token")
        }

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        floor = self._config.decision_floor
        return [rng.random() < min(max(speak_probability, floor), 1 - floor) for _ in range(self._config.group_size)]

    @torch.no_grad()
    def credit(self, groups: Sequence[Group]) -> list[Group]:
        for group in groups:
            silent, spoken = (self.fits[name].head(group.features).item() for name in ("abstain", "speak"))
            expected = group.speak_probability * spoken + (1 - group.speak_probability) * silent
            # The gate uses the critic's Δ: the one observed reward would gate out every failed hint.
            group.estimated_delta = silent - spoken
            taught = group.estimated_delta < 0 or not self._config.gate
            for branch in group.branches:
                branch.decision_advantage = branch.reward - expected
                if branch.sample:
                    found = self._advantage(branch.reward, self.fits["token"].head(branch.sample.states).tolist())
                    branch.content_advantages = found if taught else [0.0] * len(found)
        return list(groups)

    def learn(self, groups: Sequence[Group], step: int) -> None:
        played = [(group.features, branch.sample, branch.reward) for group in groups for branch in group.branches]
        examples = {
            "abstain": [(features, reward) for features, sample, reward in played if not sample],
            "speak": [(features, reward) for features, sample, reward in played if sample],
            "token": [(state, reward) for _, sample, reward in played if sample for state in sample.states],
        }
        for name, pairs in examples.items():
            self.fits[name].add(step, [features for features, _ in pairs], [reward for _, reward in pairs])
            self.fits[name].refit()


def make_algorithm(config: AlgoConfig, head: LinearHead) -> Algorithm:
    if isinstance(config, PpoConfig):
        return Ppo(config, head)
    if isinstance(config, GrpoConfig):
        return Grpo(config, head)
    assert isinstance(config, CoupledConfig)
    return CoupledGrpo(config)
