"""An on-policy update from a step's groups. Every rank has all the groups, and runs its shard of micro-batches."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mempi.errors import require
from mempi.finetuning.engine import LossTerm
from mempi.finetuning.sft import cross_entropy_terms
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.objective.losses import clipped_surrogate, kl_estimate
from mempi_configs.schema import AlgoConfig
from mempi_train.algorithms.base import Algorithm, make_algorithm
from mempi_train.algorithms.micro_batch import MicroBatch
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.groups import Branch, Group
from mempi_train.rl.reference import Reference

Rows = Sequence[tuple[Group, Branch]]


class Updater:
    """Takes optimiser steps on the algorithm's loss."""

    def __init__(
        self,
        guide: Guide,
        config: AlgoConfig,
        process_group: ProcessGroup | None = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        self.guide = guide
        self.config = config
        self.algorithm = algorithm or make_algorithm(config, guide.head)
        process_group = process_group or ProcessGroup()
        self.reference = Reference(guide, process_group.world) if config.kl_weight else None  # before ZeRO shards it
        self.engine = process_group.make_engine(guide, config.max_grad_norm, config.micro_batch_tokens)

    def update(self, groups: Sequence[Group], replay: PromptHintPairs = (), lr_scale: float = 1.0) -> dict[str, float]:
        """`replay` has bank hints to imitate. Metrics are means over the epochs."""
        config = self.config
        means = defaultdict[str, float](float)
        references = dict[int, Tensor]()
        for _ in range(config.passes if groups or replay else 0):
            metrics = self.backward(groups, replay, references)
            norm = self.engine.step(config.learning_rate * lr_scale, config.decision_learning_rate * lr_scale)
            for name, value in {**metrics, "grad_norm": norm}.items():
                means[name] += value / config.passes
        return dict(means)

    def backward(
        self,
        groups: Sequence[Group],
        replay: PromptHintPairs = (),
        references: dict[int, Tensor] | None = None,
    ) -> dict[str, float]:
        """Adds the step's gradient. `references` keeps the reference's log-probabilities from one epoch to the next."""
        config = self.config
        all_rows = [(group, branch) for group in groups for branch in group.branches]
        for _, branch in all_rows:
            sound = len(branch.content_advantages) in (0, len(branch.ids))
            require(sound, "a branch's content_advantages need one value for each of its ids")
        # One row always runs: without a gradient, Adam would skip the step that a zero gradient takes.
        rows = [row for row in all_rows if self.algorithm.has_gradient(row[1])] or all_rows[-1:]
        cuts = self.engine.micro_batches(_token_ids(rows))
        references = {} if references is None else references
        if self.reference:
            self._score_reference(self.reference, rows, cuts, references)
        sums = defaultdict[str, float](float)
        step_tokens = _count_tokens(all_rows)
        scored_tokens = _count_tokens(rows)

        def policy_term(cut: slice) -> Tensor:
            batch = MicroBatch(
                rows[cut],
                self.guide.score_once(_token_ids(rows[cut]), config.temperature),
                references.get(cut.start),
                self.guide.head,
                config.detach_decision,
                step_tokens,
                len(all_rows),
            )
            loss = self.algorithm.loss(batch)
            require(isinstance(loss, Tensor) and loss.dim() == 0, "an algorithm's loss must return a scalar tensor")
            for name, values in _diagnostics(batch, config.clip).items():
                sums[name] += (values.sum() / scored_tokens).item()
            for name, value in batch.metrics.items():
                sums[name] += float(value)
            return loss + 0 * batch.log_probs.sum()  # every rank's backward pass must reach the backbone

        def replay_term(term: LossTerm) -> Tensor:
            loss = term()
            sums["imitation_loss"] += loss.item()
            return config.imitation_weight * loss

        replay_terms = [partial(replay_term, term) for term in cross_entropy_terms(self.engine, replay)]
        self.engine.backward([*(partial(policy_term, cut) for cut in cuts), *replay_terms])
        return self.engine.sum_over_ranks(sums)

    @torch.no_grad()
    def _score_reference(
        self, reference: Reference, rows: Rows, cuts: Sequence[slice], references: dict[int, Tensor]
    ) -> None:
        with self.engine.gathered_weights(), reference.gathered() as model:
            for cut in self.engine.shard(cuts):
                if cut.start not in references:
                    scores = self.guide.score_once(_token_ids(rows[cut]), self.config.temperature, model)
                    references[cut.start] = scores.log_probs


@torch.no_grad()
def _diagnostics(batch: MicroBatch, clip: float) -> dict[str, Tensor]:
    """Each has shape [tokens]."""
    _, clipped = clipped_surrogate(batch.log_probs, batch.old_log_probs, batch.advantages, clip)
    gap = (batch.log_probs - batch.sampler_log_probs).abs()
    found = {"entropy": batch.entropy, "clip_share": clipped, "log_prob_gap": gap}
    if batch.reference_log_probs is not None:
        found["kl"] = kl_estimate(batch.log_probs, batch.reference_log_probs)
    return found


def _token_ids(rows: Rows) -> PromptHintPairs:
    return [(group.prompt, branch.ids) for group, branch in rows]


def _count_tokens(rows: Rows) -> int:
    return max(sum(len(branch.ids) for _, branch in rows), 1)
