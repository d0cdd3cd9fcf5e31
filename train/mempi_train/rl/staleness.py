"""Makes groups that an older guide sampled fit for an update of today's.

The clip must bound the update, and not the drift since sampling. So the old policy of the surrogate is the guide as it
is now, and a truncated importance weight accounts for the one that sampled (decoupled PPO: Hilton et al., 2021).
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mempi.guide.guide import Guide
from mempi_train.rl.groups import Group


@torch.no_grad()
def rescore(guide: Guide, groups: Sequence[Group], temperature: float) -> None:
    """Gives each group this guide's states and probabilities, and keeps those that it was sampled with."""
    if not groups:
        return
    for group, prompt in zip(groups, guide.encode_all([group.context.shown for group in groups]), strict=True):
        group.prompt = prompt
    rows = [(group, branch) for group in groups for branch in group.branches]
    scores = guide.score([(group.prompt, branch.ids) for group, branch in rows], temperature)
    lengths = [len(branch.ids) for _, branch in rows]
    probabilities = guide.speak_probabilities(scores.features)
    log_probs = scores.log_probs.split(lengths)
    states = scores.states.cpu().split(lengths)
    for group in groups:
        group.stale_probability = group.speak_probability
    for row, (group, branch) in enumerate(rows):
        group.features = scores.features[row].cpu().clone()
        group.speak_probability = probabilities[row]
        if sample := branch.sample:
            now = tuple(log_probs[row].tolist())
            branch.sample = replace(
                sample, log_probs=now, states=states[row].clone(), sampler_log_probs=sample.log_probs
            )
