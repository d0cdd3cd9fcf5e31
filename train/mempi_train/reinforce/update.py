"""One update of the guide from a step's groups."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.guide.scoring import Branches, tree_tokens
from mempi.objective.losses import clipped_surrogate, decision_log_probs, kl_estimate
from mempi.tokens import fill_batches
from mempi_configs.schema import AlgoConfig
from mempi_train.reinforce.groups import Group


class Updater:
    def __init__(self, guide: Guide, config: AlgoConfig) -> None:
        self.guide, self.config = guide, config
        self._accelerator = Accelerator(device_placement=False)
        weights = guide.trainable_weights()
        # The KL reference is the guide as it is now. Switching adapters off would give the base model instead.
        self._reference = {name: weight.detach().clone() for name, weight in weights.items() if config.kl_weight}
        self.optimizer = torch.optim.Adam(
            [
                {"params": list(weights.values()), "lr": config.learning_rate},
                {"params": list(guide.head.parameters()), "lr": config.decision_learning_rate},
            ]
        )

    def update(self, groups: Sequence[Group], imitate: Branches = (), rate_share: float = 1.0) -> dict[str, float]:
        """`imitate` adds a supervised loss on those hints. Metrics are means over the passes."""
        rates = self.config.learning_rate, self.config.decision_learning_rate
        for parameters, rate in zip(self.optimizer.param_groups, rates, strict=True):
            parameters["lr"] = rate * rate_share
        totals: dict[str, float] = {}
        for _ in range(self.config.passes):
            metrics = self.backward(groups, imitate)
            content, decision = (
                self._accelerator.clip_grad_norm_(parameters["params"], self.config.max_grad_norm).item()
                for parameters in self.optimizer.param_groups
            )
            require(content + decision < float("inf"), "the gradient is not finite; lower algo.learning_rate")
            self.optimizer.step()
            self.optimizer.zero_grad()
            for name, value in {**metrics, "grad_norm": content}.items():
                totals[name] = totals.get(name, 0.0) + value / self.config.passes
        return totals

    def backward(self, groups: Sequence[Group], imitate: Branches = ()) -> dict[str, float]:
        """Adds the batch's gradient. Each loss is divided by a count over the whole batch, however that is cut up."""
        branches = sum(len(group.branches) for group in groups)
        tokens = max(sum(len(branch.ids) for group in groups for branch in group.branches), 1)
        budget = self.config.micro_batch_tokens
        sums: Counter[str] = Counter()
        for part in fill_batches(groups, lambda group: tree_tokens(_branches([group])), budget):
            content, decision, measured = self._losses(part)
            self._accelerator.backward(content / tokens + decision / branches)
            sums.update({name: value.sum().item() for name, value in measured.items()})
        metrics = {name: total / tokens for name, total in sums.items()}

        imitated = sum(len(hint) for _, hint in imitate)
        for pairs in fill_batches(imitate, lambda pair: tree_tokens([pair]), budget):
            loss = -self.guide.score(pairs).log_probs.sum() / imitated
            self._accelerator.backward(self.config.imitation_weight * loss)
            metrics["imitation_loss"] = metrics.get("imitation_loss", 0.0) + loss.item()
        return metrics

    def _losses(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        config, device = self.config, self.guide.backbone.device
        played = [(group, branch) for group in groups for branch in group.branches]
        scores = self.guide.score(_branches(groups), config.temperature)

        old = torch.tensor([p for _, b in played if b.sample for p in b.sample.log_probs], device=device)
        advantages = torch.tensor([a for _, branch in played for a in branch.content_advantages], device=device)
        content, clipped = clipped_surrogate(scores.log_probs, old, advantages, config.clip)
        measured = {"entropy": scores.entropy, "clip_share": clipped, "log_prob_gap": (scores.log_probs - old).abs()}
        if config.kl_weight:
            with torch.no_grad():
                reference = self.guide.score(_branches(groups), config.temperature, self._run_reference).log_probs
            measured["kl"] = kl_estimate(scores.log_probs, reference)
            content = content + config.kl_weight * measured["kl"]
        if config.entropy_weight:
            failed = torch.tensor([float(not b.episode.success) for _, b in played for _ in b.ids], device=device)
            content = content - config.entropy_weight * failed * scores.rivalry
        measured["content_loss"] = content
        if config.fits_decision:
            return content.sum(), content.new_zeros(()), measured

        spoke = torch.tensor([branch.sample is not None for _, branch in played], device=device)
        before = torch.tensor([group.speak_probability for group, _ in played], device=device).logit(1e-7)
        logits = self.guide.head(scores.features.detach() if config.detach_decision else scores.features)
        decision, _ = clipped_surrogate(
            decision_log_probs(logits, spoke),
            decision_log_probs(before, spoke),
            torch.tensor([branch.decision_advantage for _, branch in played], device=device),
            config.clip,
        )
        return content.sum(), decision.sum(), measured

    def _run_reference(self, **inputs: Any) -> Any:
        return torch.func.functional_call(self.guide.backbone, self._reference, kwargs=inputs)


def _branches(groups: Sequence[Group]) -> Branches:
    return [(group.prompt, branch.ids) for group in groups for branch in group.branches]
