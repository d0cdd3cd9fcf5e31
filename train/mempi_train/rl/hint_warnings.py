"""Warns, while Stage 2 runs, of signs that its episodes are being wasted."""

import logging
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

log = logging.getLogger(__name__)

WINDOW = 5  # steps, since one may be unlucky
# A metric, the mean over the window at which it is a sign, and what to say of that mean.
SIGNS = {
    "cut_off_share": (
        0.5,
        "%.0f%% of the hints were cut off at the limit. Raise guide.prompt.max_hint_tokens, "
        "or teach shorter hints in Stage 1",
    ),
    "same_hint_share": (
        0.8,
        "the hints have collapsed: %.0f%% were one text, whatever the task. If that text works, a fixed prompt "
        "will do; if not, raise algo.kl_weight or algo.entropy_weight",
    ),
    "equal_score_share": (
        0.95,
        "the hints teach nothing: in %.0f%% of the groups every episode scored the same, with or without one. "
        "The tasks may be too easy or too hard, or the agent may ignore hints; pilot=true tells which",
    ),
}


class HintWarnings:
    """A step callback. Each warning is given once, and again only if the sign has gone and come back."""

    def __init__(self) -> None:
        self._recent = {name: deque[float](maxlen=WINDOW) for name in SIGNS}
        self._given: set[str] = set()

    def __call__(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        for name, (limit, warning) in SIGNS.items():
            if stage != "reinforce" or metrics.get(name) is None:
                continue
            recent = self._recent[name]
            recent.append(metrics[name])
            if len(recent) < WINDOW or fmean(recent) < limit:
                self._given.discard(name)
            elif name not in self._given:
                self._given.add(name)
                log.warning(f"over the {WINDOW} steps up to step %d, {warning}", step, 100 * fmean(recent))
