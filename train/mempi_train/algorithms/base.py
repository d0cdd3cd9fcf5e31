"""The base class of an RL algorithm: which branches to play, their advantages, the loss, and what to save."""

import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mempi.errors import require
from mempi.guide.head import LinearHead
from mempi.objective.losses import clipped_surrogate, kl_estimate
from mempi.utils.hooks import HasHooks
from mempi_configs.plugins import build, build_callable
from mempi_configs.schema import AlgoConfig
from mempi_train.algorithms.fitted_heads import WindowFit
from mempi_train.algorithms.micro_batch import MicroBatch
from mempi_train.rl.groups import Branch, Group

if TYPE_CHECKING:
    from mempi_train.rl.history import History

# Truncated importance sampling, for hints from vLLM or an older guide; the weight is 1 for this guide's own.
MAX_SAMPLER_WEIGHT = 3.0


class Algorithm(HasHooks):
    """In each step the trainer calls `decide` for each task, `advantages`, `loss` for each micro-batch, `after_update`.

    Subclass this or a built-in algorithm. The constructor is yours, and gets `algo.options`. Every rank sees all of a
    step's groups but only some micro-batches, so state must change in `advantages` or `after_update`, never in `loss`.
    """

    config: AlgoConfig
    history: "History"  # every earlier training episode; read it in `advantages` or `after_update`
    advantage: Any  # what `algo.advantage` names
    fits: dict[str, WindowFit]  # heads that are fitted outright; they are saved with each checkpoint
    decision_is_fitted: bool = False  # if so, the decision head gets no gradient
    samples_decisions: bool = True  # False where `decide` ignores the probability, so stale decisions need no weight

    def setup(self, config: AlgoConfig, decision_head: LinearHead) -> None:
        """Called once, before the first step and before `load_state_dict`."""
        self.config = config
        self.advantage = build_callable("algo.advantage", config.advantage)
        self.fits = {}

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        """Whether each branch of a group speaks. Draw only from `rng`, or a resumed run will differ."""
        return [rng.random() < speak_probability for _ in range(self.config.group_size)]

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        """Sets each branch's `decision_advantage` and `content_advantages`, and returns the groups to train on."""
        raise NotImplementedError

    def loss(self, batch: MicroBatch) -> Tensor:
        """The micro-batch's share of the step's loss, as a scalar."""
        content = self.content_loss(batch).sum() / batch.step_tokens
        batch.metrics["content_loss"] = content.item()
        if self.decision_is_fitted:
            return content
        return content + self.decision_loss(batch).sum() / batch.step_branches

    def content_loss(self, batch: MicroBatch) -> Tensor:
        """[tokens]: the clipped surrogate, plus the KL penalty, minus the entropy bonus of hints that failed."""
        config = self.config
        loss, _ = clipped_surrogate(batch.log_probs, batch.old_log_probs, batch.advantages, config.clip)
        loss = loss * (batch.old_log_probs - batch.sampler_log_probs).exp().clamp(max=MAX_SAMPLER_WEIGHT)
        if batch.reference_log_probs is not None:
            loss = loss + config.kl_weight * kl_estimate(batch.log_probs, batch.reference_log_probs)
        if config.entropy_weight:
            failed = batch.per_token([float(not branch.episode.success) for branch in batch.branches])
            loss = loss - config.entropy_weight * failed * batch.top_k_entropy
        return loss

    def decision_loss(self, batch: MicroBatch) -> Tensor:
        """[branches]: the clipped surrogate of each decision."""
        loss, _ = clipped_surrogate(
            batch.decision_log_probs, batch.old_decision_log_probs, batch.decision_advantages, self.config.clip
        )
        if not self.samples_decisions:
            return loss
        drift = batch.old_decision_log_probs - batch.sampler_decision_log_probs
        return loss * drift.exp().clamp(max=MAX_SAMPLER_WEIGHT)

    def has_gradient(self, branch: Branch) -> bool:
        """False spares the branch its forward pass. With a loss of your own, every branch is run."""
        losses = ("loss", "content_loss", "decision_loss")
        if any(getattr(type(self), name) is not getattr(Algorithm, name) for name in losses):
            return True
        config = self.config
        regularised = config.kl_weight or (config.entropy_weight and not branch.episode.success)
        content = branch.sample and (regularised or any(branch.content_advantages))
        return bool(content or (branch.decision_advantage and not self.decision_is_fitted))

    def after_update(self, groups: Sequence[Group], step: int) -> None:
        """Learns whatever is not trained by gradient."""

    def state_dict(self) -> Mapping[str, Any]:
        """Your own state, for checkpoints. Each value is a tensor, or something that JSON can hold."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` gave. Tensors come on the CPU."""
        require(not state, f"{type(self).__name__} saves a state, so it needs a load_state_dict")


def new_algorithm(config: AlgoConfig) -> Algorithm:
    """The one that `algo._target_` names, or else the built-in one of that config. It is not yet set up."""
    algorithm = build("algo", {**config.options, "_target_": config._target_ or config.built_in})
    require(isinstance(algorithm, Algorithm), f"algo._target_={config._target_} must subclass mempi_train.Algorithm")
    return algorithm


def make_algorithm(config: AlgoConfig, decision_head: LinearHead) -> Algorithm:
    """`new_algorithm`, ready to train that head."""
    algorithm = new_algorithm(config)
    algorithm.setup(config, decision_head)
    return algorithm
