"""How many episodes a comparison needs at most, so that a budget can keep them back."""

import math

from mempi_configs.schema import CompareConfig

RETRY_MARGIN = 0.02  # for faults, beyond the share that the run has had so far


def episodes_to_test(rules: CompareConfig, memory: str, tasks: int) -> int:
    """What playing that many tasks takes, with every attempt and every further sample."""
    further_plays = rules.samples if rules.samples > 1 else 0
    return tasks * (rules.attempts_for(memory) + further_plays)


def margin_for_retries(episodes: int) -> int:
    """The episodes to keep back beside those."""
    return math.ceil(RETRY_MARGIN * episodes)
