"""`algo=ppo`: PPO, with linear critics in place of a group's comparison."""

import random
from collections.abc import Sequence

import torch

from mempi.episodes.records import GUIDE
from mempi.errors import MempiError
from mempi.guide.head import LinearHead
from mempi_configs.schema import AlgoConfig, GrpoConfig, PpoConfig
from mempi_train.algorithms.base import Algorithm
from mempi_train.algorithms.fitted_heads import DecisionFit, WindowFit
from mempi_train.rl.groups import Branch, Group

DECISION_PENALTY = GrpoConfig.fit_penalty


class Ppo(Algorithm):
    """The critics value abstaining, speaking and each token of a hint. `algo.advantage` is a `TokenAdvantage`."""

    config: PpoConfig

    def setup(self, config: AlgoConfig, decision_head: LinearHead) -> None:
        if not isinstance(config, PpoConfig):
            raise MempiError(f"{type(self).__name__} builds on Ppo, so it needs algo=ppo")
        super().setup(config, decision_head)
        for name in ("abstain", "speak", "token"):
            self.fits[name] = WindowFit(LinearHead(len(decision_head.weight)), config.fit_window, config.fit_penalty)
        self.decision_is_fitted = config.fit_decision
        if self.decision_is_fitted:
            self.fits["decision"] = DecisionFit(decision_head, config.fit_window, DECISION_PENALTY)

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        return super().decide(self._sampled_with(speak_probability), rng)

    @torch.no_grad()
    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        if self.config.replayed_tasks:
            groups = [*groups, *self._replayed(groups)]
        for group in groups:
            abstain_value = self.fits["abstain"].head(group.features).item()
            speak_value = self.fits["speak"].head(group.features).item()
            expected = group.speak_probability * speak_value + (1 - group.speak_probability) * abstain_value
            # The Δ gate uses the critic's Δ: the one observed reward would gate out every failed hint.
            group.estimated_delta = abstain_value - speak_value
            gate_is_open = group.estimated_delta < 0 or not self.config.gate
            for branch in group.branches:
                branch.decision_advantage = branch.reward - expected
                if branch.sample:
                    found = self.advantage(branch.reward, self.fits["token"].head(branch.sample.states).tolist())
                    branch.content_advantages = found if gate_is_open else [0.0] * len(found)
        return list(groups)

    def after_update(self, groups: Sequence[Group], step: int) -> None:
        played = [(group.features, branch.sample, branch.reward) for group in groups for branch in group.branches]
        examples = {
            "abstain": [(features, reward) for features, sample, reward in played if not sample],
            "speak": [(features, reward) for features, sample, reward in played if sample],
            "token": [(state, reward) for _, sample, reward in played if sample for state in sample.states],
        }
        if self.decision_is_fitted:
            examples["decision"] = [(g.features, self._delta(g, branch)) for g in groups for branch in g.branches]
        for name, pairs in examples.items():
            self.fits[name].add(step, [features for features, _ in pairs], [reward for _, reward in pairs])
            self.fits[name].refit()

    def _replayed(self, fresh: Sequence[Group]) -> list[Group]:
        """The earlier groups of this step's tasks and of some others. The loss weights them by their drift."""
        history = self.history
        earlier_tasks = history.task_ids()
        drawn = random.Random(history.step).sample(earlier_tasks, min(self.config.replayed_tasks, len(earlier_tasks)))
        groups = history.groups([*(group.context.task.id for group in fresh), *drawn], until_step=history.step - 1)
        return [group for group in groups if all(branch.proposer == GUIDE for branch in group.branches)]

    def _sampled_with(self, speak_probability: float) -> float:
        floor = self.config.decision_floor
        return min(max(speak_probability, floor), 1 - floor)

    def _delta(self, group: Group, branch: Branch) -> float:
        """One branch's unbiased estimate of Δ: its advantage, over the probability of the decision that it took."""
        speak_probability = self._sampled_with(group.sampler_probability)
        if branch.sample:
            return -branch.decision_advantage / speak_probability
        return branch.decision_advantage / (1 - speak_probability)
