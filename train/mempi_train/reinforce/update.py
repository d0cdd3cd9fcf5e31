"""One update of the guide from a step's groups. Every rank has all the groups, and runs its share of the passes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mempi.guide.guide import Guide
from mempi.guide.scoring import Branches
from mempi.objective.losses import clipped_surrogate, decision_log_probs, kl_estimate
from mempi_configs.schema import AlgoConfig
from mempi_train.engine.crew import Crew
from mempi_train.fine_tuning import imitation
from mempi_train.reinforce.groups import Branch, Group

Played = Sequence[tuple[Group, Branch]]

# Truncated importance sampling, for hints from another sampler; the weight is 1 for those from the guide itself.
MAX_SAMPLER_WEIGHT = 3.0


class Updater:
    def __init__(self, guide: Guide, config: AlgoConfig, crew: Crew | None = None) -> None:
        self.guide = guide
        self.config = config
        # The KL reference is the guide as it is now. Switching adapters off would give the base model instead.
        weights = guide.trainable_weights() if config.kl_weight else {}
        self._reference = {name: weight.detach().clone() for name, weight in weights.items()}
        self.engine = (crew or Crew()).engine(guide, config.max_grad_norm, config.micro_batch_tokens)

    def update(self, groups: Sequence[Group], imitate: Branches = (), rate_share: float = 1.0) -> dict[str, float]:
        """`imitate` adds a supervised loss on those hints. Metrics are means over the passes."""
        config = self.config
        totals = dict[str, float]()
        references = dict[int, Tensor]()
        for _ in range(config.passes if groups or imitate else 0):
            metrics = self.backward(groups, imitate, references)
            norm = self.engine.step(config.learning_rate * rate_share, config.decision_learning_rate * rate_share)
            for name, value in {**metrics, "grad_norm": norm}.items():
                totals[name] = totals.get(name, 0.0) + value / config.passes
        return totals

    def backward(
        self, groups: Sequence[Group], imitate: Branches = (), references: dict[int, Tensor] | None = None
    ) -> dict[str, float]:
        """Adds the batch's gradient. Each loss is divided by a count over the whole batch, however that is cut up."""
        config = self.config
        engine = self.engine
        sums = dict[str, float]()
        everything = [(group, branch) for group in groups for branch in group.branches]
        # One row always runs: without a gradient, Adam would skip the step that a zero gradient takes.
        played = [each for each in everything if self._teaches(each[1])] or everything[-1:]
        tokens, scored = (max(sum(len(branch.ids) for _, branch in rows), 1) for rows in (everything, played))
        cuts = engine.passes(_branches(played))
        known = {} if references is None else references
        if config.kl_weight:
            with engine.whole(), torch.no_grad():
                for cut in (cut for cut in engine.mine(cuts) if cut.start not in known):
                    scores = self.guide.score_once(_branches(played[cut]), config.temperature, self._run_reference)
                    known[cut.start] = scores.log_probs

        def part(cut: slice) -> Tensor:
            content, decision, measured = self._losses(played[cut], known.get(cut.start))
            shares = {name: values.sum() / scored for name, values in measured.items()}
            for name, share in {**shares, "content_loss": content / tokens}.items():
                sums[name] = sums.get(name, 0.0) + share.item()
            return content / tokens + decision / len(everything)

        rehearsal = imitation(engine, imitate, config.imitation_weight, sums)
        engine.backward([*(partial(part, cut) for cut in cuts), *rehearsal])
        return engine.total(sums)

    def _teaches(self, branch: Branch) -> bool:
        """False where the branch's gradient is exactly zero."""
        config = self.config
        regularised = config.kl_weight or (config.entropy_weight and not branch.episode.success)
        content = branch.sample and (regularised or any(branch.content_advantages))
        return bool(content or (branch.decision_advantage and not config.fits_decision))

    def _losses(self, played: Played, reference: Tensor | None) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        config = self.config
        scores = self.guide.score_once(_branches(played), config.temperature)
        tensor = partial(torch.tensor, device=scores.log_probs.device)

        samples = [branch.sample for _, branch in played if branch.sample]
        old = tensor([p for sample in samples for p in sample.log_probs])
        advantages = tensor([a for _, branch in played for a in branch.content_advantages])
        content, clipped = clipped_surrogate(scores.log_probs, old, advantages, config.clip)
        drawn = tensor([p for sample in samples for p in sample.sampler_log_probs or sample.log_probs])
        content = content * (old - drawn).exp().clamp(max=MAX_SAMPLER_WEIGHT)
        measured = {"entropy": scores.entropy, "clip_share": clipped, "log_prob_gap": (scores.log_probs - drawn).abs()}
        if reference is not None:
            measured["kl"] = kl_estimate(scores.log_probs, reference)
            content = content + config.kl_weight * measured["kl"]
        if config.entropy_weight:
            failed = tensor([float(not b.episode.success) for _, b in played for _ in b.ids])
            content = content - config.entropy_weight * failed * scores.top_k_entropy
        if config.fits_decision:
            return content.sum(), content.new_zeros(()), measured

        spoke = tensor([branch.sample is not None for _, branch in played])
        before = tensor([group.speak_probability for group, _ in played]).logit(1e-7)
        logits = self.guide.head(scores.features.detach() if config.detach_decision else scores.features)
        decision, _ = clipped_surrogate(
            decision_log_probs(logits, spoke),
            decision_log_probs(before, spoke),
            tensor([branch.decision_advantage for _, branch in played]),
            config.clip,
        )
        return content.sum(), decision.sum(), measured

    def _run_reference(self, **inputs: Any) -> Any:
        return torch.func.functional_call(self.guide.backbone, self._reference, kwargs=inputs)


def _branches(played: Played) -> Branches:
    return [(group.prompt, branch.ids) for group, branch in played]
