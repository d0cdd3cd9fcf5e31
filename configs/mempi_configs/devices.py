"""The models that a config puts on a device: checked before any rank starts, and named once in the log."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mempi.errors import PACKAGES, MempiError
from mempi.models.gpus import gpu_fault
from mempi.models.loading import describe_device, pick_device, pick_dtype
from mempi_configs.schema import RunConfig, TrainConfig

log = logging.getLogger(__name__)


class DeviceChoice(NamedTuple):
    """One model's `device` and `dtype` options."""

    device: str
    dtype: str


def device_choices(config: RunConfig) -> dict[str, DeviceChoice]:
    """Those of the models that the run may load, by dotted key."""
    choices = {}
    parts = {"agent": config.agent, "env": config.env, "mix": config.mix}
    comparison = {"llm": config.llm, "memory": {name: config.memory[name] for name in config.compared}}
    if isinstance(config, TrainConfig):
        parts["hinter"] = config.hinter
        comparison["eval_agent"] = config.eval_agent
        if not config.pilot and config.stop_after != "bank":
            choices["guide"] = DeviceChoice(config.guide.device, config.guide.dtype)
        if config.pilot or config.stop_after or not config.compared:
            comparison = {}
    return choices | dict(_choices_in(parts | comparison))


def check_gpus(config: RunConfig) -> None:
    """Stops a run whose `auto` would mean the CPU only because torch cannot use the GPUs."""
    cpu_option = None
    if isinstance(config, TrainConfig):
        if config.guide.device == "cpu":  # the user has chosen it, so the other models may follow
            return
        cpu_option = "guide.device=cpu"
    if any(choice.device in ("auto", "cuda") for choice in device_choices(config).values()):
        require_usable_gpus(config.distributed.num_processes, cpu_option)


def require_usable_gpus(count: int | None, cpu_option: str | None) -> None:
    """Raises if there are GPUs, and torch cannot use the first `count` of them; None means all."""
    if fault := gpu_fault(range(count) if count else None):
        by_option = f"give {cpu_option}, or " if cpu_option else ""
        raise MempiError(f"{fault}. To run on the CPU, {by_option}set CUDA_VISIBLE_DEVICES to an empty string")


def log_devices(choices: Mapping[str, DeviceChoice], ranks: int = 1) -> None:
    """One line with each device and precision, and what uses it. Raises for a choice that cannot be had."""
    users = defaultdict(list)
    for key, choice in choices.items():
        try:
            device = pick_device(choice.device)
            dtype = pick_dtype(choice.dtype, device)
        except MempiError as error:
            raise MempiError(f"{key}: {error}") from error
        users[describe_device(device, dtype)].append("memories" if key.startswith("memory.") else key.split(".")[0])
    if users:
        places = "; ".join(f"{place} for {', '.join(dict.fromkeys(keys))}" for place, keys in users.items())
        log.info("device: %s%s", places, f" (rank 0 of {ranks})" if ranks > 1 else "")


def _choices_in(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, DeviceChoice]]:
    for name, node in options.items():
        if not isinstance(node, dict):
            continue
        is_ours = str(node.get("_target_")).split(".")[0] in PACKAGES  # a user's class may mean something else by it
        if is_ours and "device" in node:
            yield f"{prefix}{name}", DeviceChoice(str(node["device"]), str(node.get("dtype", "auto")))
        yield from _choices_in(node, f"{prefix}{name}.")
