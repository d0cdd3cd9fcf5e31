"""From a group's rewards to the advantages of its decisions and hints. The Δ gate is in `decoupled`."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from mempi.types import Advantages

EPSILON = 1e-4


def silence_gain(rewards: Sequence[float], spoke: Sequence[bool]) -> float | None:
    """Δ: how much more abstaining earned than speaking. None unless the group tried both."""
    silent = [reward for reward, speaks in zip(rewards, spoke, strict=True) if not speaks]
    spoken = [reward for reward, speaks in zip(rewards, spoke, strict=True) if speaks]
    return fmean(silent) - fmean(spoken) if silent and spoken else None


def decoupled(rewards: Sequence[float], spoke: Sequence[bool], gate: bool = True, scale: bool = False) -> Advantages:
    """Whether to speak is judged across the two kinds of branch; what to say, among the hints, where speaking paid.

    Without `gate`, hints are trained even where it did not. `scale` divides by the rewards' standard deviation.
    """
    delta = silence_gain(rewards, spoke)
    if delta is None:
        raise ValueError("a decoupled group needs a branch that abstains and one that speaks")
    spoken_value = fmean(reward for reward, speaks in zip(rewards, spoke, strict=True) if speaks)
    unit = _unit(rewards, scale)
    gate_is_open = delta < 0 or not gate  # the Δ gate: hints are trained only where speaking paid
    return Advantages(
        [(-delta if speaks else delta) / unit for speaks in spoke],
        [
            (r - spoken_value) / unit if speaks and gate_is_open else 0.0
            for r, speaks in zip(rewards, spoke, strict=True)
        ],
    )


def decision_only(
    rewards: Sequence[float], spoke: Sequence[bool], gate: bool = True, scale: bool = False
) -> Advantages:
    """`decoupled` with no advantage for any hint, to measure what the content's policy gradient adds."""
    return Advantages(decoupled(rewards, spoke, gate, scale).decision, [0.0] * len(rewards))


def coupled(rewards: Sequence[float], spoke: Sequence[bool], scale: bool = False) -> Advantages:
    """Stock GRPO: one advantage for a branch's decision and hint alike.

    `scale` divides by the rewards' standard deviation.
    """
    mean = fmean(rewards)
    unit = _unit(rewards, scale)
    shared = [(reward - mean) / unit for reward in rewards]
    return Advantages(shared, shared)


def gae(reward: float, values: Sequence[float], trace_decay: float = 0.95) -> list[float]:
    """Generalised advantage estimates for a hint's tokens, with the reward at the last one and no discount.

    `values` has the critic's value before each token, and `trace_decay` is GAE's λ.
    """
    advantages = []
    running = 0.0
    following = reward
    for value in reversed(values):
        running = following - value + trace_decay * running
        advantages.append(running)
        following = value
    return advantages[::-1]


def _unit(rewards: Sequence[float], scale: bool) -> float:
    return pstdev(rewards) + EPSILON if scale else 1.0
