"""What an algorithm's loss is given."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mempi.guide.head import LinearHead
from mempi.guide.scoring import Scores
from mempi.objective.losses import decision_log_probs
from mempi_train.rl.groups import Branch, Group


class MicroBatch:
    """Some of a step's branches, after one forward pass.

    A tensor has shape [tokens], with the hints' tokens branch after branch, or [branches]. A branch that abstained has
    no tokens. A group stays in one micro-batch unless the model cannot score it as one sequence.
    """

    def __init__(
        self,
        rows: Sequence[tuple[Group, Branch]],
        scores: Scores,
        reference_log_probs: Tensor | None,
        head: LinearHead,
        detach_decision: bool,
        step_tokens: int,
        step_branches: int,
    ) -> None:
        self.groups = [group for group, _ in rows]  # of each branch
        self.branches = [branch for _, branch in rows]
        self.step_tokens = step_tokens  # in the whole step, on all ranks: divide a sum over tokens by this
        self.step_branches = step_branches  # and a sum over branches by this
        self.log_probs = scores.log_probs  # [tokens], with a gradient
        self.entropy = scores.entropy  # [tokens], without one
        self.top_k_entropy = scores.top_k_entropy  # [tokens], with one
        self.reference_log_probs = reference_log_probs  # [tokens], of Stage 2's first guide; None if kl_weight is 0
        self.metrics: dict[
            str, float
        ] = {}  # what the loss puts here is summed over the step's micro-batches, and logged
        self._head = head
        self._features = scores.features.detach() if detach_decision else scores.features
        self._samples = [branch.sample for branch in self.branches if branch.sample]

    @cached_property
    def old_log_probs(self) -> Tensor:
        """[tokens], under the guide as it was before this step's update."""
        return self._tensor([each for sample in self._samples for each in sample.log_probs])

    @cached_property
    def sampler_log_probs(self) -> Tensor:
        """[tokens], as the sampler gave them. They differ from `old_log_probs` with vLLM or stale hints."""
        return self._tensor([each for sample in self._samples for each in sample.sampler_log_probs or sample.log_probs])

    @cached_property
    def advantages(self) -> Tensor:
        """[tokens]: the branches' `content_advantages`."""
        return self._tensor([each for b in self.branches for each in b.content_advantages or [0.0] * len(b.ids)])

    @cached_property
    def spoke(self) -> Tensor:
        """[branches], true where the guide gave a hint."""
        return self._tensor([branch.sample is not None for branch in self.branches])

    @cached_property
    def rewards(self) -> Tensor:
        """[branches]"""
        return self._tensor([float(branch.reward) for branch in self.branches])

    @cached_property
    def decision_log_probs(self) -> Tensor:
        """[branches], of the decision that each branch took, with a gradient."""
        return decision_log_probs(self._head(self._features), self.spoke)

    @cached_property
    def old_decision_log_probs(self) -> Tensor:
        """[branches], as they were before this step's update."""
        return self._log_probs_of([group.speak_probability for group in self.groups])

    @cached_property
    def sampler_decision_log_probs(self) -> Tensor:
        """[branches], under the guide that made the decisions. It is an older one only with stale hints."""
        return self._log_probs_of([group.sampler_probability for group in self.groups])

    @cached_property
    def decision_advantages(self) -> Tensor:
        """[branches]"""
        return self._tensor([branch.decision_advantage for branch in self.branches])

    def per_token(self, values: Sequence[float] | Tensor) -> Tensor:
        """From [branches] to [tokens]: each branch's value, for each of its tokens."""
        lengths = self._tensor([len(branch.ids) for branch in self.branches])
        return torch.as_tensor(values, device=lengths.device).repeat_interleave(lengths)

    def per_branch(self, values: Tensor) -> Tensor:
        """From [tokens] to [branches]: the sum over each branch's tokens."""
        return torch.stack([part.sum() for part in values.split([len(branch.ids) for branch in self.branches])])

    def _log_probs_of(self, speak_probabilities: Sequence[float]) -> Tensor:
        return decision_log_probs(self._tensor(speak_probabilities).logit(1e-7), self.spoke)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.log_probs.device)
