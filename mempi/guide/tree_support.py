"""Finds out, by a short trial, whether a model scores a prefix tree as it scores plain sequences."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.guide.scoring import score_plain, score_tree

log = logging.getLogger(__name__)

DENSE_TOKENS = 4096  # a dense mask grows with the square of the tokens
WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
TRIAL = [([5, 6, 7], [12, 13, 14]), ([15, 16], [17, 18])]
DECOY = ([5, 6, 7], [8, 9, 10, 11] * 4)  # it comes first, where a model that ignores the mask would see it
# Of the hidden states' relative error. In small real models, rounding to bfloat16 gives up to 3%, and no mask over 30%.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class TreeSupport(NamedTuple):
    """How a model takes a tree."""

    limit: float  # the most tokens in one; 0 if it takes none
    dense: bool = True  # it needs a whole mask, and takes no layout


def tree_support(forward: Callable[..., Any], config: Any, like: Tensor, takes_layouts: bool) -> TreeSupport:
    """Tries a layout, and then a dense mask. Warns if neither will do, as training is then much slower."""
    window = min((size for name in WINDOWS if (size := getattr(config, name, None))), default=float("inf"))
    # Recurrent layers ignore the mask, by too little to show in a short trial at low precision.
    kinds = getattr(config, "layer_types", None) or ()
    cause = "it has recurrent layers"
    if not any(not kind.endswith("_attention") or "linear" in kind for kind in kinds):
        for dense in (False, True) if takes_layouts else (True,):
            error = trial_error(forward, like, dense)
            if error <= TOLERANCE[like.dtype]:
                return TreeSupport(min(window, DENSE_TOKENS) if dense else window, dense)
        cause = f"in a trial it was {error:.1%} off" if error < float("inf") else "it cannot take a prefix tree"
    log.warning("the guide's model will read a prompt again for each of its hints, which is slower: %s", cause)
    return TreeSupport(0)


@torch.no_grad()
def trial_error(forward: Callable[..., Any], like: Tensor, dense: bool) -> float:
    """How far a small tree's hidden states lie from the plain ones, relative to their size.

    It is infinite for a model that fails on a tree, or ignores its positions.
    """

    def stretched(position_ids: Tensor, **inputs: Any) -> Any:
        return forward(position_ids=2 * position_ids, **inputs)

    plain = score_plain(forward, TRIAL, 1.0, like).states
    try:
        tree, moved = (
            score_tree(each, [DECOY, *TRIAL], 1.0, like, dense).states[-len(plain) :] for each in (forward, stretched)
        )
    except torch.OutOfMemoryError:  # says nothing of the model, and the ranks must agree on the limit
        raise
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return float("inf")
    # Wrong positions can move the states by less than bfloat16's rounding does, so they get a test with no tolerance.
    return float("inf") if torch.equal(tree, moved) else float((tree - plain).norm() / plain.norm())
