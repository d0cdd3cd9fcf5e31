"""Merges prompts and hints into prefix trees, so that whatever they share is computed once."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from mempi.models.attention import Forest, Tree
from mempi.models.tokens import additive, fill_batches

# Masked attention grows with the square of a tree, so unrelated prompts share one only up to this size.
TREE_TOKENS = 512

Ids = Sequence[int]
PromptHintPairs = Sequence[tuple[Ids, Ids]]  # (prompt, hint); the hint is empty on a branch that abstains


def families(branches: PromptHintPairs) -> list[PromptHintPairs]:
    """The runs of branches that have one prompt."""
    return [list(same) for _, same in groupby(branches, key=lambda branch: branch[0])]


def tree_tokens(family: PromptHintPairs) -> int:
    """An upper bound on the tokens in the tree of branches that have one prompt."""
    return len(family[0][0]) + sum(map(len, {tuple(hint) for _, hint in family}))


class PrefixTrees:
    """Branches as one sequence of nodes. A hint's last token predicts nothing, and gets no node."""

    def __init__(self, branches: PromptHintPairs, like: Tensor) -> None:
        """`like` gives the masks' device and precision."""
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = []  # for each branch, its nodes from the prompt's last one on
        self._like = like
        chunks = fill_batches(families(branches), tree_tokens, TREE_TOKENS)
        self.layout = Forest([self._add_tree([branch for family in chunk for branch in family]) for chunk in chunks])

    def _add_tree(self, branches: PromptHintPairs) -> Tree:
        start = len(self.tokens)
        nodes: dict[tuple[int, int], int] = {}  # by parent and token
        makers: list[int] = []  # for each node, the first branch that has it
        paths = []
        for number, (prompt, hint) in enumerate(branches):
            path = [-1]
            for token in (*prompt, *hint[:-1]):
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            paths.append(path[1:])
            new = len(nodes) - len(makers)
            makers += [number] * new
            self.positions += range(len(path) - 1 - new, len(path) - 1)
            self.paths.append([start + node for node in path[len(prompt) :]])
        self.tokens += [token for _, token in nodes]

        # Numbers rise along a path, so a node's ancestors are the earlier nodes of any branch that has it.
        trunk = len(paths[0])
        has_node = torch.zeros(len(branches), len(nodes), dtype=torch.bool)
        for number, path in enumerate(paths):
            has_node[number, path] = True
        visible = has_node.to(self._like.device)[makers[trunk:]].tril(trunk)
        return Tree(trunk, additive(visible, self._like.dtype))
