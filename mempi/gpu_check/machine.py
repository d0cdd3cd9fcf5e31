"""The versions, the card and the driver, which a bug report needs, and how fast the card is at its best."""

import platform
import statistics
import subprocess
import time
from collections.abc import Callable

import torch

import mempi
from mempi.errors import require
from mempi.gpu_check.libraries import installed_version
from mempi.gpu_check.table import OK, Result
from mempi.models.cpu.matmul import faster_matmul
from mempi.models.loading import pick_device, pick_dtype
from mempi.sizing.floors import Ceilings
from mempi.sizing.peak_memory import GIB

LIBRARIES = ("transformers", "peft", "accelerate", "trl", "deepspeed", "vllm")
TIMED_RUNS = 5


def versions() -> Result:
    """Of mempi, Python, the libraries that are installed, and the driver."""
    version_of = {"mempi": mempi.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    version_of["CUDA"] = torch.version.cuda or "none"
    version_of["driver"] = _driver()
    version_of |= {name: installed_version(name) or "none" for name in LIBRARIES}
    listed = ", ".join(f"{name} {version}" for name, version in version_of.items())
    return Result(OK, f"{listed}; {platform.system()} {platform.machine()}")


def check_device(name: str, dtype: str, ceilings: Callable[[], Ceilings]) -> Result:
    """Describes the device, the precision and the ceilings. A CPU passes only where it was asked for."""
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
    precision = str(pick_dtype(dtype, device)).removeprefix("torch.")
    bandwidth, rate = ceilings()
    return Result(OK, f"{described}, {precision}; it moves {bandwidth / 1e9:,.0f} GB/s, at {rate / 1e12:.3g} TFLOP/s")


def measure_ceilings(device: torch.device, precision: torch.dtype) -> Ceilings:
    """From a large copy, which counts both the bytes read and those written, and from a large matrix product."""
    side, copied_bytes = (1024, 2**26) if device.type == "cpu" else (8192, 2**30)
    source = torch.randint(256, (copied_bytes,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    square = torch.randn(side, side, dtype=precision, device=device)
    multiply = faster_matmul(square, square) or torch.nn.functional.linear
    return Ceilings(
        2 * copied_bytes / median_seconds(lambda: target.copy_(source), device),
        2 * side**3 / median_seconds(lambda: multiply(square, square), device),
    )


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median time of a few runs, after one that warms up."""
    work()
    seconds = []
    for _ in range(TIMED_RUNS):
        started = clock(device)
        work()
        seconds.append(clock(device) - started)
    return statistics.median(seconds)


def _driver() -> str:
    """Asked of the driver's own tool, which answers even where torch cannot use it."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=30).partition("\n")[0]
    except FileNotFoundError:
        return "none"
    except (OSError, subprocess.SubprocessError):
        return "unknown (nvidia-smi failed)"
