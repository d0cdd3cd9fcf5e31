"""`algo.search`: where a group's hints all failed, the episodes that its repeats saved go to other hints.

A guide that has imitated a bank is sure of itself, and of its mistakes too, so it samples the same failing hint again
and again. The hints that are tried instead come from a beam search. They are not the policy's samples, so they get no
advantage, and only `Discoveries` learns from them.
"""

from collections.abc import Collection, Mapping, Sequence

from mempi.guide.guide import Guide
from mempi.rollout.scheduler import Scheduler
from mempi.types import Request, Reward
from mempi_train.rl.fork_points import advice
from mempi_train.rl.groups import Branch, Group, count_tokens, is_finite, prompt_batches

MAX_WIDTH = 24  # of a beam, which widens to get past the hints that a task has already had


def search(
    guide: Guide, scheduler: Scheduler, groups: Sequence[Group], reward: Reward, failed: Mapping[str, Collection[str]]
) -> None:
    """Fills in `searched` for the groups that need it. `failed` has each task's hints that failed at earlier steps."""
    stuck = [group for group in groups if group.all_failed and _repeats(group)]
    planned: list[tuple[Group, str]] = []
    for batch in prompt_batches(guide, [(group, list(group.prompt)) for group in stuck]):
        known = [{*_hints(group), *failed.get(group.context.task.id, ())} for group, _ in batch]
        widths = [min(len(its) + _repeats(group), MAX_WIDTH) for (group, _), its in zip(batch, known, strict=True)]
        likeliest = guide.likeliest(guide.prefill([prompt for _, prompt in batch]), widths)
        for (group, _), its, hints in zip(batch, known, likeliest, strict=True):
            new = [hint for hint in hints if hint and hint not in its]
            planned += [(group, hint) for hint in new[: _repeats(group)]]
    if not planned:
        return
    requests = [Request(group.context.task.id, hint, group.context.history) for group, hint in planned]
    episodes = scheduler.play(requests, "searching for hints", scheduler.rollout.with_memory(advice(guide)))
    for (group, hint), episode in zip(planned, episodes, strict=True):
        share = count_tokens(guide, [hint]) / guide.prompt.max_hint_tokens
        if not episode.fault and is_finite(earned := reward(episode, share)):
            group.searched[hint] = Branch(None, episode, float(earned), length_share=share)


def _hints(group: Group) -> list[str]:
    return [branch.sample.text for branch in group.branches if branch.sample]


def _repeats(group: Group) -> int:
    return sum(branch.is_repeat for branch in group.branches if branch.sample)
