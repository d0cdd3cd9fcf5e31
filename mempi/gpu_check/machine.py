"""The versions, the card and the driver, which a bug report needs."""

import platform
import subprocess
from importlib import metadata

import torch

import mempi
from mempi.errors import require
from mempi.gpu_check.table import OK, Result
from mempi.models.loading import pick_device, pick_dtype
from mempi.sizing.peak_memory import GIB

LIBRARIES = ("transformers", "peft", "accelerate", "trl", "deepspeed", "vllm")


def versions() -> Result:
    """Of mempi, Python, the libraries that are installed, and the driver."""
    found = {"mempi": mempi.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    found["CUDA"] = torch.version.cuda or "none"
    found["driver"] = _driver()
    found |= {name: _version(name) for name in LIBRARIES}
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    return Result(OK, f"{listed}; {platform.system()} {platform.machine()}")


def check_device(name: str, dtype: str) -> Result:
    """Describes the device and the precision. A CPU passes only where it was asked for."""
    device = pick_device(name)
    require(
        device.type != "cpu" or name == "cpu",
        "torch finds no GPU. To try the checks without one, run: make gpu-check ARGS='--device cpu --tiny'",
    )
    described = device.type
    if device.type == "cuda":
        torch.cuda.set_device(device)
        card = torch.cuda.get_device_properties(device)
        free, total = torch.cuda.mem_get_info(device)
        described = (
            f"{card.name} ({device}, of {torch.cuda.device_count()}), capability {card.major}.{card.minor}, "
            f"{free / GIB:.1f} of {total / GIB:.1f} GiB free"
        )
    return Result(OK, f"{described}, {str(pick_dtype(dtype, device)).removeprefix('torch.')}")


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "none"


def _driver() -> str:
    """Asked of the driver's own tool, which answers even where torch cannot use it."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=30).partition("\n")[0]
    except FileNotFoundError:
        return "none"
    except (OSError, subprocess.SubprocessError):
        return "unknown (nvidia-smi failed)"
