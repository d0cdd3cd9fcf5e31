"""The guide's own proposals: for each task, which branches speak, and the hint of each that does."""

from collections.abc import Callable, Sequence

from mempi.guide.guide import Guide
from mempi.guide.many_hints import prompt_batches
from mempi.guide.sampling import Sample
from mempi.types import Context
from mempi.utils.seeding import derive_seed
from mempi_train.rl.groups import Group, Plan

Decide = Callable[[float], list[bool]]  # from a speak probability to a group's decisions
Write = Callable[[Sequence[Sequence[int]], int], list[Sample]]  # from prompts and a seed to a hint for each


def plan_groups(
    guide: Guide,
    contexts: Sequence[Context],
    decide: Decide,
    temperature: float,
    seed: int,
    write: Write | None = None,
    group_size: int = 1,
) -> Plan:
    """A group for each context, with its branches' hints.

    `write` samples in the guide's place. `group_size` says how many hints a prompt may get, for a GPU's batches.
    """
    plan: Plan = []
    unwritten: list[tuple[Group, list[bool]]] = []
    encoded = list(zip(contexts, guide.encode_all([context.shown for context in contexts]), strict=True))
    for batch in prompt_batches(guide, encoded, group_size):
        prefill = guide.prefill([prompt for _, prompt in batch])
        features = prefill.features.cpu()
        for row, probability in enumerate(guide.speak_probabilities(prefill.features)):
            group = Group(*batch[row], features[row].clone(), probability, [])
            unwritten.append((group, decide(probability)))
        if not write:
            owners = [row for row, (_, decisions) in enumerate(unwritten) for speaks in decisions if speaks]
            plan += _with_hints(unwritten, guide.write(prefill, owners, temperature, derive_seed(seed, len(plan))))
            unwritten = []
        del prefill  # its cache must be gone before the next is made
    if write:  # in one call, since such an engine makes its own batches
        prompts = [group.prompt for group, decisions in unwritten for speaks in decisions if speaks]
        plan = _with_hints(unwritten, write(prompts, derive_seed(seed, 0)))
    return plan


def _with_hints(decided: Sequence[tuple[Group, list[bool]]], samples: Sequence[Sample]) -> Plan:
    hints = iter(samples)
    return [(group, [next(hints) if speaks else None for speaks in decisions]) for group, decisions in decided]
