"""How many episodes a comparison needs at most, so that a budget can keep them back."""

import math
from collections.abc import Collection, Sequence

from mempi_configs.schema import CompareConfig

RETRY_MARGIN = 0.02  # for faults, beyond the share that the run has had so far


def episodes_to_test(rules: CompareConfig, memory: str, tasks: int) -> int:
    """What playing that many tasks takes, with every attempt and every further sample."""
    further_plays = rules.samples if rules.samples > 1 else 0
    return tasks * (rules.attempts_for(memory) + further_plays)


def memories_changed_by(options: Sequence[str], memories: Collection[str]) -> set[str]:
    """Those that may have to be played again once these options of a comparison have changed."""
    changed = set()
    for option in options:
        group, _, within = option.partition(".")
        if group == "memory":
            changed.add(within.split(".")[0])
        elif group not in ("memories", "tokenizer") and option != "compare.baselines":
            changed.update(memories)
    return changed


def margin_for_retries(episodes: int) -> int:
    """The episodes to keep back beside those."""
    return math.ceil(RETRY_MARGIN * episodes)
