"""Batches whose hints are written and whose episodes are still being played. A checkpoint holds them as JSON."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

import torch

from mempi.guide.sampling import Sample
from mempi.rollout.episode_json import task_record
from mempi.types import Context, Task
from mempi_train.rl.groups import Group, Plan

GROUPS = "groups"
VALIDATION = "validation"


@dataclass(frozen=True)
class Batch:
    """A step's groups, or a validation's, from all ranks."""

    kind: str  # GROUPS or VALIDATION
    step: int
    sampled_after: int  # this many updates
    records: list[dict[str, Any]]  # one for each group
    share_repeats: bool = False  # a group's equal hints have one episode


def plan_records(plan: Plan) -> list[dict[str, Any]]:
    """Token ids of prompts and hidden states are left out, as they are worked out again for the update."""
    return [
        {
            "task": task_record(group.context.task),
            "observation": group.context.observation,
            "screenshot": b64encode(group.context.screenshot or b"").decode(),
            "speak_probability": group.speak_probability,
            "samples": [sample and _sample_record(sample) for sample in samples],
        }
        for group, samples in plan
    ]


def plan_of(records: list[dict[str, Any]]) -> Plan:
    """The inverse of `plan_records`, with empty prompts and states."""
    plan: Plan = []
    for record in records:
        screenshot = b64decode(record["screenshot"]) or None
        context = Context(Task(**record["task"]), record["observation"], screenshot=screenshot)
        group = Group(context, (), torch.empty(0), record["speak_probability"], [])
        plan.append((group, [sample and _sample_of(sample) for sample in record["samples"]]))
    return plan


def _sample_record(sample: Sample) -> dict[str, Any]:
    log_probs = sample.sampler_log_probs or sample.log_probs
    return {"ids": list(sample.ids), "log_probs": list(log_probs), "text": sample.text, "cut_off": sample.cut_off}


def _sample_of(record: dict[str, Any]) -> Sample:
    return Sample(tuple(record["ids"]), tuple(record["log_probs"]), record["text"], record["cut_off"], torch.empty(0))
