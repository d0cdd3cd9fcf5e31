"""Stage 2's experience: proposing hints, writing them into the table, and reading them back as played groups."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mempi.bank.secrets import start_without_secrets
from mempi.episodes.keys import Replicates
from mempi.episodes.records import TRUNK, Batch, Proposal, TaskProposals, Work
from mempi.errors import require
from mempi.guide.guide import Guide, Shown
from mempi.guide.many_hints import likeliest_hints, prompt_batches
from mempi.guide.sampling import Sample
from mempi.rollout.base import Rollout
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Request, Reward
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed
from mempi_train.algorithms.base import Algorithm
from mempi_train.rl.batch_queue import BatchQueue
from mempi_train.rl.batches import plan_of, played_groups, request_for
from mempi_train.rl.fork_points import advice, fork_points
from mempi_train.rl.groups import Group, Plan
from mempi_train.rl.proposers import Proposer
from mempi_train.rl.ranks import Ranks
from mempi_train.rl.sampling import plan_groups
from mempi_train.rl.staleness import rescore
from mempi_train.rl.vllm_sampler import VllmSampler

log = logging.getLogger(__name__)


class Experience:
    """All ranks call each method together.

    `guide_name` tells this run's guide from those that the folder trained before it was given more tasks.
    """

    def __init__(
        self,
        guide: Guide,
        scheduler: Scheduler,
        reward: Reward,
        ranks: Ranks,
        vllm: VllmSampler | None,
        in_background: bool,
        guide_name: str,
    ) -> None:
        self.queue = BatchQueue(scheduler, ranks, in_background, self._advised)
        self.guide_name = guide_name
        self._guide = guide
        self._reward = reward
        self._ranks = ranks
        self._vllm = vllm
        self._too_long: set[str] = set()

    @property
    def scheduler(self) -> Scheduler:
        """The one that plays just now."""
        return self.queue.scheduler

    def sample(self, task_ids: Sequence[str], algorithm: Algorithm, step: int) -> Plan:
        """A group for each task, with the branches that the algorithm asks for."""
        config = algorithm.config
        scheduler = self.scheduler
        write = self._write_with_vllm if self._vllm else None

        def sample_shard(shard: list[str]) -> Plan:
            rng = random.Random(derive_seed(scheduler.seed, step, self._ranks.world.rank))
            contexts = self.contexts(shard)
            if scheduler.rollout.asks_during_episode:
                with scheduler.working_on(Work(TRUNK, step), self.guide_name):
                    contexts = fork_points(self._guide, scheduler, contexts, rng.getrandbits(32))
            decide = partial(algorithm.decide, rng=rng)
            seed = rng.getrandbits(32)
            return plan_groups(self._guide, contexts, decide, config.temperature, seed, write, config.hints_for_a_task)

        if self._vllm:
            self._vllm.sync()
        return self._ranks.map_shards(sample_shard, task_ids)

    def greedy(self, task_ids: Sequence[str]) -> Plan:
        """A group for each task, with one branch that abstains and one that has the greedy hint."""

        def plan_shard(shard: list[str]) -> Plan:
            return plan_groups(self._guide, self.contexts(shard), lambda _: [False, True], temperature=0.0, seed=0)

        return self._ranks.map_shards(plan_shard, task_ids)

    def likeliest(self, contexts: Sequence[Context]) -> list[list[str]]:
        """For each context, the hints of a beam search."""
        return self._ranks.map_in_order(partial(likeliest_hints, self._guide), [context.shown for context in contexts])

    def further_hints(self, proposers: dict[str, Proposer], groups: Sequence[Group], work: Work) -> list[TaskProposals]:
        """What the proposers would try next on these played groups."""
        guide = self._guide

        def propose_for_shard(shard: list[Group]) -> list[TaskProposals]:
            proposals: list[dict[str, Proposal]] = [{} for _ in shard]
            for name, proposer in proposers.items():
                hints = list(proposer.propose(guide, shard))
                require(len(hints) == len(shard), f"the proposer {name} must return a list of hints for each group")
                for group, group_hints, by_hint in zip(shard, hints, proposals, strict=True):
                    is_text = not isinstance(group_hints, str) and all(isinstance(hint, str) for hint in group_hints)
                    require(is_text, f"the proposer {name} must return a list of hints for each group")
                    for hint in filter(None, group_hints):
                        key = self.episode_key(work, request_for(group.context, hint))
                        token_ids = tuple(guide.prompt.encode_hint(guide.tokenizer, hint))
                        by_hint.setdefault(hint, Proposal(hint, key, name, token_ids))
            return [
                TaskProposals(group.context.task.id, tuple(by_hint.values()), group.context, group.speak_probability)
                for group, by_hint in zip(shard, proposals, strict=True)
                if by_hint
            ]

        return self._ranks.map_shards(propose_for_shard, groups)

    def episode_key(self, work: Work, request: Request, asking: int = 0) -> str:
        """The key under which the table will have that episode."""
        rollout = self.scheduler.rollout
        advised = self._advised(rollout)
        replicates = Replicates(self.scheduler.ledger.world, work, self.guide_name)
        return replicates.key(request, advised, advised is not rollout, asking)

    def groups(
        self, batch: Batch, share_repeats: bool, fresh_plan: Plan | None = None, temperature: float | None = None
    ) -> list[Group]:
        """A played batch's groups.

        `fresh_plan` is the batch as this very guide sampled it, with its hidden states. Without one, the groups are fit
        for an update only if the hints' `temperature` is given, which has them scored again.
        """
        plan = fresh_plan or plan_of(batch.tasks)
        rescoring = None if fresh_plan else temperature

        def read_shard(places: list[int]) -> list[Group]:
            tasks = [batch.tasks[place] for place in places]
            return self.read(tasks, [plan[place] for place in places], share_repeats, rescoring)

        return self._ranks.map_shards(read_shard, range(len(batch.tasks)))

    def read(
        self,
        tasks: Sequence[TaskProposals],
        plan: Plan,
        share_repeats: bool,
        temperature: float | None,
        counts_faults: bool = True,
    ) -> list[Group]:
        """One rank's part of `groups`."""
        groups = played_groups(self._guide, self.scheduler, tasks, plan, self._reward, share_repeats, counts_faults)
        if temperature:
            with timed("Stage 2 updates"):
                rescore(self._guide, groups, temperature)
        return groups

    def features(self, task_ids: Sequence[str]) -> Tensor:
        """[tasks, width]: the hidden states that the decision head reads."""
        guide = self._guide

        @torch.no_grad()
        def score_shard(shard: list[str]) -> list[Tensor]:
            prompts = guide.encode_all([context.shown for context in self.contexts(shard)])
            return [guide.score([(prompt, ()) for prompt in prompts]).features.cpu()] if prompts else []

        features = self._ranks.map_shards(score_shard, task_ids)
        require(features, "no training task could be opened and fitted into guide.prompt.max_prompt_tokens")
        return torch.cat(features).to(guide.head.weight.device)

    def greedy_hints(self, shown: Sequence[Shown]) -> tuple[Tensor, list[str]]:
        """For any inputs: the hidden states that the decision head reads, [inputs, width], and the greedy hints."""
        guide = self._guide

        def write_shard(shard: list[Shown]) -> list[tuple[Tensor, str]]:
            written: list[tuple[Tensor, str]] = []
            for batch in prompt_batches(guide, list(enumerate(guide.encode_all(shard))), 1):
                prefill = guide.prefill([prompt for _, prompt in batch])
                features = [row.clone() for row in prefill.features.cpu()]
                written += zip(features, (hint.text for hint in guide.write(prefill, range(len(batch)))), strict=True)
                del prefill  # its cache must be gone before the next is made
            return written

        written = self._ranks.map_in_order(write_shard, shown)
        return torch.stack([features for features, _ in written]), [hint for _, hint in written]

    def contexts(self, task_ids: Sequence[str]) -> list[Context]:
        """How the tasks start, without those that are too long for the guide. One rank may call this alone.

        Their secrets are hidden, as in the bank and in the table, so the guide is never taught to repeat one.
        """
        guide = self._guide
        contexts = self.scheduler.contexts([task_id for task_id in task_ids if task_id not in self._too_long])
        for task in (context.task for context in contexts):
            if not guide.prompt.fits(guide.tokenizer, task.goal):
                log.warning("Stage 2 leaves out task %s, which is over guide.prompt.max_prompt_tokens", task.id)
                self._too_long.add(task.id)
        return [start_without_secrets(context) for context in contexts if context.task.id not in self._too_long]

    def _advised(self, rollout: Rollout) -> Rollout:
        return rollout.with_memory(advice(self._guide))

    def _write_with_vllm(self, prompts: Sequence[Sequence[int]], seed: int) -> list[Sample]:
        assert self._vllm
        with self._ranks.interruptions.shielded():  # or its engine would keep the requests
            return self._vllm.write(prompts, seed)


def with_searched(groups: Sequence[Group], searched: Sequence[Group]) -> list[Group]:
    """The groups, each with the branches that the proposers added to it."""
    by_place = {_place_of(group): group for group in searched}
    joined = []
    for group in groups:
        branches = by_place[_place_of(group)].branches if _place_of(group) in by_place else []
        joined.append(replace(group, searched={branch.episode.hint or "": branch for branch in branches}))
    return joined


def _place_of(group: Group) -> tuple[str, int]:
    return group.context.task.id, len(group.context.history)
