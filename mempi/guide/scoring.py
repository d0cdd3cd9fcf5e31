"""Log-probabilities of hints, with gradients.

Prompts and hints are merged into prefix trees and run as a single sequence, in which each token sees only its
ancestors. A shared KV cache would save the same work, but gradient checkpointing drops it silently. Models that cannot
take a tree run one sequence at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.guide.logits import read_logits
from mempi.guide.prefix_trees import PrefixTrees, PromptHintPairs
from mempi.models.attention import layout_inputs

LAST_STATES = [-1]  # as `output_hidden_states`: every layer's would take several times the KV cache


class Scores(NamedTuple):
    """What the losses need from a forward pass. `tokens` counts the hints' tokens, branch after branch."""

    features: Tensor  # [branches, width]: the hidden state at the prompt's end, which the decision head reads
    log_probs: Tensor  # [tokens]
    entropy: Tensor  # [tokens], without a gradient
    top_k_entropy: Tensor  # [tokens]: the entropy among the few likeliest tokens alone; this one has a gradient
    states: Tensor  # [tokens, width]: the hidden state that predicts each token, detached, for a critic


def score_tree(
    forward: Callable[..., Any], branches: PromptHintPairs, temperature: float, like: Tensor, dense: bool = False
) -> Scores:
    """Scores the branches in one forward pass over their prefix trees.

    `like` gives the device and the precision. With `dense`, the model gets a whole mask in place of a layout.
    """
    trees = PrefixTrees(branches, like)
    sources = [node for path, (_, hint) in zip(trees.paths, branches, strict=True) for node in path[: len(hint)]]
    kept = sorted({*sources, trees.paths[0][0]})
    slots = {node: slot for slot, node in enumerate(kept)}
    attention = {"attention_mask": trees.layout.dense_mask()} if dense else layout_inputs(trees.layout, like)
    output = forward(
        input_ids=torch.tensor([trees.tokens], device=like.device),
        position_ids=torch.tensor([trees.positions], device=like.device),
        use_cache=False,
        logits_to_keep=torch.tensor(kept, device=like.device),
        output_hidden_states=LAST_STATES,
        **attention,
    )
    hidden = output.hidden_states[-1][0]
    rows = torch.tensor([slots[node] for node in sources], dtype=torch.long, device=like.device)
    targets = [token for _, hint in branches for token in hint]
    read = read_logits(output.logits.squeeze(0), rows, targets, temperature)
    return Scores(hidden[[path[0] for path in trees.paths]].float(), *read, hidden.detach()[sources].float())


def score_plain(forward: Callable[..., Any], branches: PromptHintPairs, temperature: float, like: Tensor) -> Scores:
    """Scores each branch in a forward pass of its own, under the model's usual causal mask."""
    parts = []
    for prompt, hint in branches:
        ids = torch.tensor([[*prompt, *hint[:-1]]], device=like.device)
        tail = max(len(hint), 1)
        output = forward(input_ids=ids, use_cache=False, logits_to_keep=tail, output_hidden_states=LAST_STATES)
        hidden = output.hidden_states[-1][0, -tail:].float()
        rows = torch.arange(len(hint), device=like.device)
        read = read_logits(output.logits.squeeze(0)[-tail:], rows, hint, temperature)
        parts.append(Scores(hidden[:1], *read, hidden.detach()[: len(hint)]))
    return join_scores(parts)


def join_scores(parts: Sequence[Scores]) -> Scores:
    """The scores of several forward passes, one after another."""
    return Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))
