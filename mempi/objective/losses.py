"""Losses for each token or decision. The caller sums them and divides by a count over the whole batch."""

import torch
from torch import Tensor


def clipped_surrogate(log_probs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, and a mask of where the clip cut off its gradient.

    `old` has the log-probabilities at sampling time. All tensors have one shape: [tokens], or [branches] for decisions.
    """
    ratio = (log_probs - old).exp()
    plain = ratio * advantages
    bounded = ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(plain, bounded), bounded < plain


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Estimates KL(policy ‖ reference) from tokens that the policy sampled; never negative.

    This is the k3 estimator. Both log-probabilities and the result are [tokens].
    """
    gap = (reference - log_probs).clamp(max=20)  # one freak token must not overflow the batch
    return gap.expm1() - gap


def decision_log_probs(logits: Tensor, spoke: Tensor) -> Tensor:
    """The log-probability of what each branch did, speak or abstain, from its logit of speaking. All are [branches]."""
    return torch.nn.functional.logsigmoid(torch.where(spoke, logits, -logits))
