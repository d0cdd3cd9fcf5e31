"""DeepSpeed's ZeRO: the ranks share out the optimiser's state and the gradients, and at stage 3 the weights too.

The decision head is small, and stays with the plain optimiser.
"""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from torch import Tensor, distributed, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from mempi.finetuning.engine import LossTerm, require_finite
from mempi_train.engines.ddp import DdpEngine, LossModule


class ZeroEngine(DdpEngine):
    """DeepSpeed steps the backbone."""

    def backward(self, terms: Sequence[LossTerm]) -> None:
        # A rank that has fewer micro-batches than the others runs zero-weight ones, so that the collectives match.
        rounds = max(-(-len(terms) // self.world.size), 1)
        own = [*self.shard(terms), *[self._zero_loss] * rounds][:rounds]
        for number, term in enumerate(own, 1):
            self._zero.set_gradient_accumulation_boundary(number == rounds)
            self._zero.backward(self._zero(term))
        if self.world.size > 1:
            for weight in self.guide.head.parameters():
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad / self.world.size
                distributed.all_reduce(weight.grad)

    def step(self, learning_rate: float, head_learning_rate: float = 0.0) -> float:
        for group in self._zero.optimizer.param_groups:
            group["lr"] = learning_rate
        self._zero.step()
        norm = float(self._zero.get_global_grad_norm() or 0.0)
        require_finite(norm if norm >= 0 else float("inf"))  # DeepSpeed's mark for it
        super().step(learning_rate, head_learning_rate)
        return norm

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        if self.options.strategy != "zero3":
            yield
            return
        from deepspeed import zero

        from mempi_train.engines.trl_internals import add_hooks, remove_hooks

        with zero.GatheredParameters(list(self._zero.parameters())):
            remove_hooks(self._zero)
            try:
                yield
            finally:
                add_hooks(self._zero)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.backward([])  # the optimiser makes room for its state at its first step
        self.step(0.0)
        self.optimizer.state.clear()
        super().load(tensors)
        steps = float(tensors.get("optimizer/0/step", 0))
        for state in self._inner.state.values():
            state["step"].fill_(steps)

    def close(self) -> None:
        self._zero.destroy()

    def _prepare(self) -> list[nn.Parameter]:
        device = self.guide.backbone.device
        options = self.options
        os.environ.setdefault("DS_ACCELERATOR", device.type)
        import deepspeed

        warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # DeepSpeed's calls
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes
        zero = {
            "stage": int(options.strategy[-1]),
            "offload_optimizer": {"device": "cpu" if options.offload else "none"},
        }
        # No bucket need be larger than the weights; the defaults take gigabytes.
        size = min(sum(map(Tensor.numel, self.guide.backbone.parameters())), 200_000_000)
        config = {
            "zero_optimization": {**zero, "reduce_bucket_size": size, "allgather_bucket_size": size, **options.zero},
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self.max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,
        }
        AcceleratorState._reset_state()  # or Stage 2 would get Stage 1's settings
        self.accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
        self._inner = torch.optim.Adam(list(self.weights.values()))
        self._zero, _ = self.accelerator.prepare(LossModule(self.guide.backbone, self.world.size), self._inner)
        unset_hf_deepspeed_config()  # or every model that is loaded from now on would be sharded too
        self.guide.eval()
        return []

    def _weight(self, weight: nn.Parameter) -> Tensor:
        from deepspeed.utils import safe_get_full_fp32_param

        return self._kept(safe_get_full_fp32_param(weight))

    def _set_weight(self, weight: nn.Parameter, value: Tensor) -> None:
        from deepspeed import zero
        from deepspeed.utils import safe_set_full_fp32_param

        with zero.GatheredParameters([weight], modifier_rank=0):
            weight.copy_(value)
        safe_set_full_fp32_param(weight, value.to(self.accelerator.device))

    def _moments(self, weight: nn.Parameter) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_optimizer_state

        if self._is_head(weight) or not self._zero.global_steps:
            return super()._moments(weight)
        found = {name: self._kept(safe_get_full_optimizer_state(weight, name)) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": next(iter(self._inner.state.values()))["step"].clone(), **found}

    def _set_moments(self, weight: nn.Parameter, moments: Mapping[str, Tensor]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        if self._is_head(weight):
            return super()._set_moments(weight, moments)
        for name in ("exp_avg", "exp_avg_sq"):
            safe_set_full_optimizer_state(weight, moments[name].to(self.accelerator.device), name)

    def _is_head(self, weight: nn.Parameter) -> bool:
        return any(weight is each for each in self.guide.head.parameters())

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", copy=True) if self.world.is_main else torch.empty(0)


def forget_process_group() -> None:
    """DeepSpeed remembers it, and the next run of a sweep has another."""
    from deepspeed import comm, utils

    utils.groups._WORLD_GROUP = comm.comm.cdb = None
