"""Whether torch can use this machine's NVIDIA GPUs, and if not, why."""

import os
import re
import subprocess
from collections.abc import Sequence
from functools import cache

import torch

from mempi.errors import first_line

# Values of CUDA_VISIBLE_DEVICES that hide every GPU on purpose. SLURM gives the last to a job that asked for none.
HIDDEN = ("", "-1", "none", "NoDevFiles")
NVIDIA_SMI_SECONDS = 30
OTHER_BUILD = "install a build of torch that suits it (https://pytorch.org/get-started/locally)"


def gpu_fault(indices: Sequence[int] | None = None) -> str | None:
    """Why torch cannot use GPUs that are present, and the cure. None if it can, or if there are none.

    `indices` are the GPUs that are wanted; None means all.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in HIDDEN:
        return None
    if not torch.cuda.is_available() and not torch.cuda.device_count() and not _installed_gpus():
        return None
    if not torch.backends.cuda.is_built():
        return f"this machine has {_installed_gpus()}, but torch {torch.__version__} is CPU-only; {OTHER_BUILD}"
    try:
        torch.cuda.init()  # `is_available` hides the cause that this raises
    except RuntimeError as error:
        cause = first_line(error).split(". ")[0] + (f", with CUDA_VISIBLE_DEVICES={visible}" if visible else "")
        return (
            f"this machine has {_installed_gpus() or 'a GPU'}, but torch {torch.__version__}, built for CUDA "
            f"{torch.version.cuda}, cannot start ({cause}); update or reload the NVIDIA driver, or {OTHER_BUILD}"
        )
    wanted = (index for index in range(torch.cuda.device_count()) if indices is None or index in indices)
    return next(filter(None, map(_missing_kernels, wanted)), None)


def usable_gpus() -> int:
    """How many GPUs torch can compute on. `torch.cuda.device_count` also counts those that it cannot start."""
    return torch.cuda.device_count() if torch.cuda.is_available() and not gpu_fault([0]) else 0


def _missing_kernels(index: int) -> str | None:
    built = torch.cuda.get_arch_list()
    if torch.version.hip or not built:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built)):
        # Machine code runs on later cards of its own generation, and PTX is compiled for any later card.
        if int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major):
            return None
    return (
        f"GPU {index}, {torch.cuda.get_device_name(index)}, has compute capability {major}.{minor}, but torch "
        f"{torch.__version__} has kernels only for {', '.join(built)}; leave it out of CUDA_VISIBLE_DEVICES, "
        f"or {OTHER_BUILD}"
    )


@cache
def _installed_gpus() -> str | None:
    """What the driver says that there is. A CPU-only torch cannot ask it."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "version mismatch" in done.stdout + done.stderr:
        return "an NVIDIA driver that was updated without a reboot"
    cards = [line.rsplit(",", 1) for line in done.stdout.splitlines() if "," in line]
    if done.returncode or not cards:
        return None
    name, driver = cards[0]
    return f"{len(cards)} × {name} with driver {driver.strip()}"


def gpu_bytes(device: torch.device) -> int | None:
    """The whole memory of a CUDA device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
