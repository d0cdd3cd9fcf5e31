"""Gradients and optimiser steps for a guide, in one process. `mempi_train.engines` extends this to many ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import TREE_TOKENS, PromptHintPairs
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing

T = TypeVar("T")

LossTerm = Callable[[], Tensor]  # one micro-batch's scalar share of a step's loss; calling runs the forward pass
MICRO_BATCH_TOKENS = 1024
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Engine:
    """Adam on the backbone's trainable weights and on the decision head, each clipped and stepped at its own rate."""

    def __init__(self, guide: Guide, max_grad_norm: float = 1.0, micro_batch_tokens: int = MICRO_BATCH_TOKENS) -> None:
        self.guide = guide
        self.max_grad_norm = max_grad_norm
        self.weights = guide.trainable_weights()
        guide.micro_batches([], 1)  # its first call runs the model, which later only all ranks together may
        # On a CPU, a longer pass is no faster, and keeps more activations.
        on_cpu = guide.backbone.device.type == "cpu"
        self.micro_batch_tokens = min(micro_batch_tokens, TREE_TOKENS) if on_cpu else micro_batch_tokens
        self._set_checkpointing()
        self.optimizer = torch.optim.Adam([{"params": self._prepare()}, {"params": list(guide.head.parameters())}])

    def micro_batches(self, branches: PromptHintPairs) -> list[slice]:
        """Cuts the branches into slices that each take one forward pass."""
        return self.guide.micro_batches(branches, self.micro_batch_tokens)

    def shard(self, micro_batches: Sequence[T]) -> Sequence[T]:
        """The micro-batches that this rank runs: in one process, all of them."""
        return micro_batches

    def backward(self, terms: Sequence[LossTerm]) -> None:
        """Adds the gradient of the terms' sum, with one term's graph in memory at a time."""
        for term in self.shard(terms):
            term().backward()

    def backward_with_loss(self, terms: Sequence[LossTerm]) -> float:
        """`backward`, which also returns this rank's share of the loss."""
        losses = []

        def recorded(term: LossTerm) -> Tensor:
            loss = term()
            losses.append(loss.item())
            return loss

        self.backward([partial(recorded, term) for term in terms])
        return sum(losses)

    def step(self, learning_rate: float, head_learning_rate: float = 0.0) -> float:
        """Clips, steps and clears the gradients. Returns the backbone's gradient norm before clipping."""
        norms = []
        for group, rate in zip(self.optimizer.param_groups, (learning_rate, head_learning_rate), strict=True):
            group["lr"] = rate
            norms.append(nn.utils.clip_grad_norm_(group["params"], self.max_grad_norm).item())
        require_finite(sum(norms))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norms[0]

    def sum_over_ranks(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Each metric, summed over the ranks. All ranks call it together."""
        return dict(sums)

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """All ranks enter together. Inside, each has all the weights, and may run the guide without gradients."""
        yield

    def state(self) -> dict[str, Tensor]:
        """The trainable weights, the head and Adam's state, by name, for a checkpoint.

        Unsharded tensors, whatever the strategy and the number of ranks. All ranks call it together.
        """
        tensors = {f"backbone/{name}": self._weight(weight) for name, weight in self.weights.items()}
        tensors |= self.guide.head.state_dict(prefix="head/")
        for index, weight in enumerate([*self.weights.values(), *self.guide.head.parameters()]):
            tensors |= {f"optimizer/{index}/{name}": each for name, each in self._moments(weight).items()}
        return {name: tensor.detach().contiguous() for name, tensor in tensors.items()}

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""
        for name, weight in self.weights.items():
            self._set_weight(weight, tensors[f"backbone/{name}"])
        for name, tensor in self.guide.head.state_dict(prefix="head/").items():
            tensor.copy_(tensors[name])
        for index, weight in enumerate([*self.weights.values(), *self.guide.head.parameters()]):
            if f"optimizer/{index}/step" in tensors:
                self._set_moments(weight, {name: tensors[f"optimizer/{index}/{name}"] for name in MOMENTS})

    def close(self) -> None:
        """Lets go of whatever would keep the guide in memory."""

    def _set_checkpointing(self) -> None:
        """A prompt and its hints stay in one pass however long they are, so such a pass is checkpointed."""
        enable_gradient_checkpointing(self.guide.backbone, self.micro_batch_tokens)

    def _prepare(self) -> list[nn.Parameter]:
        """The backbone's weights that `optimizer` steps."""
        return list(self.weights.values())

    def _weight(self, weight: nn.Parameter) -> Tensor:
        return weight

    def _set_weight(self, weight: nn.Parameter, value: Tensor) -> None:
        weight.copy_(value)

    def _moments(self, weight: nn.Parameter) -> dict[str, Tensor]:
        return dict(self.optimizer.state.get(weight, {}))

    def _set_moments(self, weight: nn.Parameter, moments: Mapping[str, Tensor]) -> None:
        placed = {
            name: each.to(weight.device if name != "step" else "cpu", copy=True) for name, each in moments.items()
        }
        self.optimizer.state[weight] = placed


def require_finite(norm: float) -> None:
    """Stops the run before a step would spoil the weights."""
    require(norm < float("inf"), "the gradient is not finite; lower the learning rate")
