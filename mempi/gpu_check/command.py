"""The command's options, and the order of the checks."""

import argparse
import gc
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch

from mempi.errors import require
from mempi.gpu_check import agreement, machine
from mempi.gpu_check.beside_trl import check_beside_trl
from mempi.gpu_check.random_guide import POSITIONS, random_guide
from mempi.gpu_check.step import check_step
from mempi.gpu_check.table import OK, Result, Table
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.models.loading import DTYPES, pick_device, pick_dtype
from mempi.sizing.peak_memory import GIB
from mempi.sizing.shapes import QWEN_7B, Shape

SMALL = Shape(2, 64, 128, 4, 2, 512)
SMALL_PROMPT = PromptFormat(max_hint_tokens=8)
SMALL_TOKENS = 600
LORA = Lora(64, 64)  # as in the paper's experiments
# Attention kernels work in tiles, so some lengths are not a multiple of any.
FULL = {
    "shape": astuple(QWEN_7B)[:6],
    "prompt_tokens": [16, 192, 1001, 4096, 16384],
    "step_tokens": 4096,
    "hint_tokens": 96,
}
TINY = {"shape": astuple(SMALL)[:6], "prompt_tokens": [16, 600], "step_tokens": 600, "hint_tokens": 8}


def main(arguments: Sequence[str] | None = None) -> int:
    """Prints the table, and returns the exit status: 1 if a check failed."""
    options = _parse(arguments)
    table = Table()
    try:
        _run_checks(table, options)
    except KeyboardInterrupt:
        return 130
    finally:
        print(table)
    return int(table.failed)


def _run_checks(table: Table, options: argparse.Namespace) -> None:
    table.run("versions", machine.versions)
    if not table.run("device", partial(machine.check_device, options.device, options.dtype)):
        return
    shape = Shape(*options.shape)
    with tempfile.TemporaryDirectory() as scratch:
        _check_exactly(table, Path(scratch, "small"), options.device)
        _check_at_size(table, Path(scratch), shape, options)
    if not options.no_trl:
        gc.collect()
        torch.cuda.empty_cache()  # the benchmark's processes need the card
        lengths = min(options.step_tokens, 512), min(options.hint_tokens, 32)
        table.run("beside TRL", partial(check_beside_trl, shape, *lengths, options.device, options.dtype))


def _check_exactly(table: Table, folder: Path, device: str) -> None:
    """A small model in float32 shows errors that bfloat16's rounding would hide."""

    def guide() -> Guide:
        return random_guide(SMALL, folder, SMALL_PROMPT, LORA, device, "float32")

    table.run("small float32 model: scoring", lambda: agreement.check_scoring(guide(), SMALL_TOKENS))
    table.run("small float32 model: sampling", lambda: agreement.check_sampling(guide(), SMALL_TOKENS))


def _check_at_size(table: Table, scratch: Path, shape: Shape, options: argparse.Namespace) -> None:
    holder: list[Guide] = []  # the only reference, so that reloading can free the guide first

    def load() -> Result:
        size = shape.weights * pick_dtype(options.dtype, pick_device(options.device)).itemsize
        roomy = shutil.disk_usage(scratch).free > 1.1 * size
        require(roomy, f"the model needs {size / GIB:.0f} GiB in {scratch.parent}; set TMPDIR to a larger folder")
        prompt = PromptFormat(max_prompt_tokens=options.step_tokens, max_hint_tokens=options.hint_tokens)
        holder.append(random_guide(shape, scratch / "model", prompt, LORA, options.device, options.dtype))
        sizes = " ".join(map(str, options.shape))
        return Result(OK, f"{shape.weights:,} random weights (shape {sizes}), LoRA of rank {LORA.rank}")

    if not table.run("model", load):
        return
    table.run("trees", lambda: agreement.check_trees(holder[0], max(options.prompt_tokens)))
    for tokens in options.prompt_tokens:
        table.run(f"scoring, {tokens:,} tokens", lambda n=tokens: agreement.check_scoring(holder[0], n))  # type: ignore[misc]
    table.run("sampling", lambda: agreement.check_sampling(holder[0], options.step_tokens))
    table.run("Stage 2 step", lambda: check_step(holder[0], shape))
    reloading = partial(agreement.check_reloading, holder, scratch / "guide", options.device, options.dtype)
    table.run("export and reload", reloading)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m mempi.gpu_check", description="Checks mempi on this GPU, with random weights and no network."
    )
    sizes = ("LAYERS", "WIDTH", "MLP", "HEADS", "KV_HEADS", "VOCABULARY")
    parser.add_argument("--shape", nargs=6, type=int, metavar=sizes, help="default: Qwen2.5-7B's")
    parser.add_argument("--prompt-tokens", nargs="+", type=int, help="the lengths at which scoring is checked")
    parser.add_argument("--step-tokens", type=int, help="of each prompt in the Stage 2 step")
    parser.add_argument("--hint-tokens", type=int)
    parser.add_argument("--tiny", action="store_true", help="defaults for those four that suit a CPU")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", choices=["auto", *DTYPES])
    parser.add_argument("--no-trl", action="store_true", help="leave out the benchmark beside TRL")
    parser.set_defaults(**(TINY if parser.parse_args(arguments).tiny else FULL))
    options = parser.parse_args(arguments)
    _, width, _, heads, kv_heads, vocabulary = options.shape
    lengths = [*options.prompt_tokens, options.step_tokens, options.hint_tokens]
    if min(*options.shape, *lengths) < 1 or max(lengths) > POSITIONS // 2:
        parser.error(f"sizes must be above 0, and lengths at most {POSITIONS // 2}")
    if width % (2 * heads) or heads % kv_heads or vocabulary < SMALL.vocabulary:
        parser.error(
            "in --shape, WIDTH must be a multiple of twice HEADS, HEADS a multiple of KV_HEADS, "
            f"and VOCABULARY at least {SMALL.vocabulary}"
        )
    return options
