"""Between the trainer's groups and the table's batches of proposals."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from mempi.episodes.records import GUIDE, NOBODY, Batch, Proposal, TaskProposals
from mempi.guide.guide import Guide
from mempi.guide.sampling import Sample
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Request, Reward
from mempi_train.rl.groups import Group, Plan
from mempi_train.rl.rewarding import is_finite, rewarded_branch

KeyOf = Callable[[Request, int], str]  # from a request, and how often it was asked before, to its episode's key


def request_for(context: Context, hint: str | None) -> Request:
    """The episode that gives that hint at that point."""
    return Request(context.task.id, hint or None, context.history)


def proposals_of(
    plan: Plan, key_of: KeyOf, share_repeats: bool, is_sampled: bool, proposer: str = GUIDE
) -> tuple[TaskProposals, ...]:
    """The plan as the table keeps it. With `share_repeats`, a group's equal hints have one episode."""
    askings = Counter[Request]()

    def proposal(context: Context, sample: Sample | None) -> Proposal:
        request = request_for(context, sample.text if sample else None)
        key = key_of(request, askings[request])
        if not share_repeats:
            askings[request] += 1
        if sample is None:
            return Proposal(None, key)
        log_probs = sample.sampler_log_probs or sample.log_probs
        return Proposal(request.hint, key, proposer, sample.ids, log_probs, sample.cut_off, is_sampled)

    tasks = []
    for group, samples in plan:
        context = group.context
        proposals = tuple(proposal(context, sample) for sample in samples)
        tasks.append(TaskProposals(context.task.id, proposals, context, group.speak_probability))
    return tuple(tasks)


def requests_of(tasks: Sequence[TaskProposals]) -> dict[str, Request]:
    """The episodes that they propose, by key."""
    return {
        proposal.episode_key: request_for(_context_of(task), proposal.hint)
        for task in tasks
        for proposal in task.proposals
    }


def plan_of(tasks: Sequence[TaskProposals]) -> Plan:
    """The inverse of `proposals_of`. Prompts and hidden states are empty until `rescore` has worked them out."""
    plan: Plan = []
    for task in tasks:
        group = Group(_context_of(task), (), torch.empty(0), task.speak_probability or 0.0, [])
        plan.append((group, [_sample_of(proposal) for proposal in task.proposals]))
    return plan


def has_same_hints(recorded: Batch, proposed: Sequence[TaskProposals]) -> bool:
    """Whether sampling again gave the recorded batch. The budget may have cut that one short."""
    proposed = proposed[: len(recorded.tasks)]
    return [task.proposals for task in recorded.tasks] == [task.proposals for task in proposed]


def played_groups(
    guide: Guide,
    scheduler: Scheduler,
    tasks: Sequence[TaskProposals],
    plan: Plan,
    reward: Reward,
    share_repeats: bool,
    counts_faults: bool = True,
) -> list[Group]:
    """The plan's groups, with their episodes from the table and their rewards. A branch with a fault is left out."""
    groups = []
    for task, (planned, samples) in zip(tasks, plan, strict=True):
        group = replace(planned, branches=[])
        seen_keys = set()
        for proposal, sample in zip(task.proposals, samples, strict=True):
            is_repeat = share_repeats and proposal.episode_key in seen_keys
            seen_keys.add(proposal.episode_key)
            episode = scheduler.table.episode(proposal.episode_key)
            if episode is None:
                continue
            branch = rewarded_branch(guide, group, sample, episode, reward)
            if is_finite(branch.reward):
                proposer = proposal.proposer if sample else GUIDE
                group.branches.append(replace(branch, is_repeat=is_repeat, proposer=proposer))
            elif counts_faults and not is_repeat:
                scheduler.report_fault(episode, f"algo.reward gave {branch.reward!r:.60}, which is not a finite number")
        if group.branches:
            groups.append(group)
    return groups


def _context_of(task: TaskProposals) -> Context:
    assert task.context, "only Stage 2's batches have contexts"
    return task.context


def _sample_of(proposal: Proposal) -> Sample | None:
    if proposal.proposer == NOBODY:
        return None
    return Sample(proposal.token_ids, proposal.log_probs, proposal.hint or "", proposal.cut_off, torch.empty(0))
