"""What both supervised loops share. It is apart from `sft`, as importing TRL takes a tenth of a gibibyte a rank."""

from collections import defaultdict

from mempi.bank.bank import Bank
from mempi.guide.guide import Guide

WARMUP_SHARE = 0.05


def examples_of(guide: Guide, bank: Bank) -> list[tuple[list[int], list[list[int]]]]:
    """Each prompt with all its hints."""
    hints = defaultdict(list)
    for entry in bank:
        ids = guide.prompt.encode_hint(guide.tokenizer, entry.hint)
        hints[entry.task, entry.observation, entry.screenshot].append(ids)
    return list(zip(guide.encode_all(list(hints)), hints.values(), strict=True))
