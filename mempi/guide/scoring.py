"""Log-probabilities of hints, with gradients.

Prompts and hints are merged into one prefix tree and run as a single sequence whose mask lets each token see only
its ancestors, so whatever they share is computed once. A shared KV cache would do the same, but gradient
checkpointing drops it silently. Models that cannot take such a mask run one sequence at a time.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.guide.logits import read_logits
from mempi.models.tokens import additive, fill_batches

# Attention grows with the square of a tree, so unrelated prompts share one only up to this size.
TREE_TOKENS = 512

Ids = Sequence[int]
PromptHintPairs = Sequence[tuple[Ids, Ids]]  # (prompt, hint); the hint is empty on a branch that abstains


class Scores(NamedTuple):
    """What the losses need from a forward pass. `tokens` counts the hints' tokens, branch after branch."""

    features: Tensor  # [branches, width]: the hidden state at the prompt's end, which the decision head reads
    log_probs: Tensor  # [tokens]
    entropy: Tensor  # [tokens], without a gradient
    top_k_entropy: Tensor  # [tokens]: the entropy among the few likeliest tokens alone; this one has a gradient
    states: Tensor  # [tokens, width]: the hidden state that predicts each token, detached, for a critic


def score(
    forward: Callable[..., Any], branches: PromptHintPairs, temperature: float, like: Tensor, limit: float
) -> Scores:
    """Scores any number of branches, a micro-batch at a time, and joins the results.

    `like` gives the device and the precision; `limit` is the model's `tree_limit`.
    """
    cuts = micro_batches(branches, TREE_TOKENS, limit)
    return _join([score_once(forward, branches[cut], temperature, like, limit) for cut in cuts])


def micro_batches(branches: PromptHintPairs, budget: float, limit: float) -> list[slice]:
    """Slices of the branches that each take one forward pass. A prompt's branches stay together wherever they can.

    `budget` is the tokens to aim for; `limit` is the model's `tree_limit`, past which each branch goes alone.
    """
    by_prompt = [list(same) for _, same in groupby(branches, key=lambda branch: branch[0])]
    sizes = []
    for chunk in fill_batches(by_prompt, tree_tokens, min(budget, limit)):
        count = sum(map(len, chunk))
        sizes += [count] if sum(map(tree_tokens, chunk)) <= limit else [1] * count
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def score_once(
    forward: Callable[..., Any], branches: PromptHintPairs, temperature: float, like: Tensor, limit: float
) -> Scores:
    """Scores one of `micro_batches`: as a tree, unless it is a single branch longer than `limit`."""
    plain = len(branches) == 1 and tree_tokens(branches) > limit
    return (score_plain if plain else score_tree)(forward, branches, temperature, like)


def tree_tokens(family: PromptHintPairs) -> int:
    """An upper bound on the tokens in the tree of branches that have one prompt."""
    return len(family[0][0]) + sum(map(len, {tuple(hint) for _, hint in family}))


def score_tree(forward: Callable[..., Any], branches: PromptHintPairs, temperature: float, like: Tensor) -> Scores:
    """Scores the branches in one forward pass over their prefix tree."""
    nodes: dict[tuple[int, int], int] = {}
    paths = []
    for prompt, hint in branches:
        path = [-1]
        for token in (*prompt, *hint[:-1]):
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(path[len(prompt) :])
    visible = torch.eye(len(nodes), dtype=torch.bool)  # [nodes, nodes]: each sees itself and its ancestors
    for (parent, _), node in nodes.items():
        if parent >= 0:
            visible[node] |= visible[parent]
    sources = [node for path, (_, hint) in zip(paths, branches, strict=True) for node in path[: len(hint)]]
    kept, slots = torch.tensor([*sources, paths[0][0]], device=like.device).unique(return_inverse=True)

    visible = visible.to(like.device)
    output = forward(
        input_ids=torch.tensor([[token for _, token in nodes]], device=like.device),
        attention_mask=additive(visible, like.dtype),
        position_ids=(visible.sum(-1) - 1)[None],
        use_cache=False,
        logits_to_keep=kept,
        output_hidden_states=True,
    )
    hidden = output.hidden_states[-1][0].float()
    targets = [token for _, hint in branches for token in hint]
    read = read_logits(output.logits.squeeze(0), slots[:-1], targets, temperature)
    return Scores(hidden[[path[0] for path in paths]], *read, hidden.detach()[sources])


def score_plain(forward: Callable[..., Any], branches: PromptHintPairs, temperature: float, like: Tensor) -> Scores:
    """Scores each branch in a forward pass of its own, under the model's usual causal mask."""
    parts = []
    for prompt, hint in branches:
        ids = torch.tensor([[*prompt, *hint[:-1]]], device=like.device)
        tail = max(len(hint), 1)
        output = forward(input_ids=ids, use_cache=False, logits_to_keep=tail, output_hidden_states=True)
        hidden = output.hidden_states[-1][0, -tail:].float()
        rows = torch.arange(len(hint), device=like.device)
        read = read_logits(output.logits.squeeze(0)[-tail:], rows, hint, temperature)
        parts.append(Scores(hidden[:1], *read, hidden.detach()[: len(hint)]))
    return _join(parts)


def tree_limit(forward: Callable[..., Any], config: Any, like: Tensor) -> float:
    """The most tokens that this model can score as a tree: 0 if a trial disagrees with the plain way."""
    trial = [([5, 6, 7], [8, 9, 10, 11]), ([5, 6, 7], [12, 13, 14]), ([15, 16], [17, 18])]
    with torch.no_grad():
        plain = score_plain(forward, trial, 1.0, like)
        try:
            tree = score_tree(forward, trial, 1.0, like)
        except torch.OutOfMemoryError:  # says nothing of the model, and the ranks must agree on the limit
            raise
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            return 0
    tolerance = 1e-3 if like.dtype == torch.float32 else 0.25
    # Recurrent layers ignore the mask, by too little to show in a short trial at low precision.
    recurrent = any(not kind.endswith("_attention") or "linear" in kind for kind in _layer_types(config))
    if recurrent or not torch.allclose(tree.log_probs, plain.log_probs, atol=tolerance):
        return 0
    windows = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
    return min((size for name in windows if (size := getattr(config, name, None))), default=float("inf"))


def _join(parts: Sequence[Scores]) -> Scores:
    return Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _layer_types(config: Any) -> Sequence[str]:
    return getattr(config, "layer_types", None) or ()
