"""Batches of proposals to the table's rows and back. A batch has a row for each of its tasks."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import asdict

from mempi.episodes.records import Batch, Proposal, Record, TaskProposals
from mempi.rollout.episode_json import task_record
from mempi.types import Context, Step, Task
from mempi.utils.secrets import hide_secrets_in
from mempi.utils.seeding import digest

PROPOSALS = "proposals"


def batch_id(batch: Batch) -> str:
    """The same for two batches of the same work that propose the same episodes."""
    return digest(asdict(batch.work), batch.episode_keys)[:16]


def batch_rows(batch: Batch, split_of: Mapping[str, str]) -> list[tuple[Record, Record | None]]:
    """Each task's row, with its trace."""
    shared = {
        "row": PROPOSALS,
        **asdict(batch.work),
        "batch": batch_id(batch),
        "batch_size": len(batch.tasks),
        "guide_step": batch.guide_step,
        "budget_share": batch.budget_share,
    }
    rows = []
    for place, task in enumerate(batch.tasks):
        row = {
            **shared,
            "place": place,
            "task_id": task.task_id,
            "split": split_of.get(task.task_id),
            "speak_probability": task.speak_probability,
            "proposals": [_proposal_record(proposal) for proposal in task.proposals],
        }
        rows.append((row, _trace(task)))
    return rows


def task_proposals_of(row: Record, trace: Record) -> TaskProposals:
    """The inverse, for one row of Stage 2."""
    proposals = tuple(
        Proposal(
            hint=proposal["hint"],
            episode_key=proposal["episode"],
            proposer=proposal["proposer"],
            token_ids=tuple(tokens["ids"]),
            log_probs=tuple(tokens["log_probs"]),
            cut_off=tokens["cut_off"],
            is_sampled=proposal["log_probability"] is not None,
        )
        for proposal, tokens in zip(row["proposals"], trace["tokens"], strict=True)
    )
    context = Context(
        Task(**{**trace["task"], "id": row["task_id"]}),
        trace["observation"],
        history=tuple(Step(**step) for step in trace["history"]),
        screenshot=b64decode(trace["screenshot"]) or None,
    )
    return TaskProposals(row["task_id"], proposals, context, row["speak_probability"])


def _proposal_record(proposal: Proposal) -> Record:
    return {
        "hint": proposal.hint,
        "proposer": proposal.proposer,
        "log_probability": proposal.log_probability,
        "episode": proposal.episode_key,
    }


def _trace(task: TaskProposals) -> Record | None:
    if task.context is None:
        return None
    shown = {
        "task": task_record(task.context.task),
        "observation": task.context.observation,
        "history": [asdict(step) for step in task.context.history],
    }
    return {
        **hide_secrets_in(shown),
        "screenshot": b64encode(task.context.screenshot or b"").decode(),
        "tokens": [
            {"ids": proposal.token_ids, "log_probs": proposal.log_probs, "cut_off": proposal.cut_off}
            for proposal in task.proposals
        ],
    }
