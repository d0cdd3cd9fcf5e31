"""The command's options, and the order of the checks."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mempi.gpu_check import agreement, machine, speed
from mempi.gpu_check.random_guide import POSITIONS
from mempi.gpu_check.served import check_abstention
from mempi.gpu_check.setting import FEW_HINTS, MANY_HINTS, Setting, Sizes
from mempi.gpu_check.table import Result, Table
from mempi.gpu_check.training import TrainerChecks
from mempi.models.loading import DTYPES
from mempi.sizing.shapes import Shape

TINY = Sizes(Shape(2, 64, 128, 4, 2, 512), 2, short_prompt=32, long_prompt=600, hint_tokens=8, scored_prompts=(16, 600))

Checks = dict[str, Callable[[], Result]]


def main(arguments: Sequence[str] | None = None) -> int:
    """Prints the table, and returns the exit status: 1 if a check failed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(_sizes(parser, options), options.device, options.dtype, Path(scratch))
        checks = _chosen(parser, options, _checks(setting))
        if options.list:
            print("\n".join(checks))
            return 0
        table = Table()
        try:
            table.run("versions", machine.versions)
            device = partial(machine.check_device, options.device, options.dtype, lambda: setting.ceilings)
            if table.run("device", device):
                for name, check in checks.items():
                    table.run(name, check)
        except KeyboardInterrupt:
            return 130
    return int(table.has_failure)


def _checks(setting: Setting) -> Checks:
    """By name, in their order. Those that share the loaded guide come first."""
    sizes = setting.sizes
    # A small model in float32 shows errors that bfloat16's rounding would hide.
    exact = Setting(TINY, setting.device, "float32", setting.scratch / "small")
    exact.scratch.mkdir()
    trainer = TrainerChecks(setting)
    return {
        "float32-scoring": partial(agreement.check_scoring, exact, TINY.long_prompt),
        "float32-sampling": partial(agreement.check_sampling, exact),
        "trees": partial(agreement.check_trees, setting),
        **{f"scoring-{tokens}": partial(agreement.check_scoring, setting, tokens) for tokens in sizes.scored_prompts},
        "sampling": partial(agreement.check_sampling, setting),
        "decoding": partial(speed.check_decoding, setting),
        "update": partial(speed.check_update, setting),
        "reload": partial(agreement.check_reloading, setting),
        "abstention": partial(check_abstention, setting),
        "run": trainer.killed_run,
        "memory": trainer.memory,
        **{
            f"step-{tokens}-{hints}": partial(trainer.step, sizes.batch(tokens, hints))
            for tokens in (sizes.short_prompt, sizes.long_prompt)
            for hints in (FEW_HINTS, MANY_HINTS)
        },
        "trl": trainer.beside_trl,
    }


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace, checks: Checks) -> Checks:
    for wanted in [*options.rows, *options.skip]:
        if not any(_is_named(name, [wanted]) for name in checks):
            parser.error(f"there is no row {wanted!r}; the rows are {', '.join(checks)}")
    return {
        name: check
        for name, check in checks.items()
        if (not options.rows or _is_named(name, options.rows)) and not _is_named(name, options.skip)
    }


def _is_named(row: str, names: Sequence[str]) -> bool:
    """A name also chooses the rows that go on from it, as `step` and `step-512` both choose `step-512-3`."""
    return any(f"{row}-".startswith(f"{name}-") for name in names)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mempi.gpu_check", description="Checks mempi on this GPU, with random weights and no network."
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help="the rows to run, such as decoding or step; default: all"
    )
    parser.add_argument("--skip", nargs="+", action="extend", default=[], metavar="ROW", help="rows to leave out")
    parser.add_argument("--no-trl", action="append_const", dest="skip", const="trl", help="the same as --skip trl")
    parser.add_argument("--list", action="store_true", help="print the rows' names, and run nothing")
    sizes = ("LAYERS", "WIDTH", "MLP", "HEADS", "KV_HEADS", "VOCABULARY")
    parser.add_argument("--shape", nargs=6, type=int, metavar=sizes, help="default: Qwen2.5-7B's")
    parser.add_argument("--prompt-tokens", nargs="+", type=int, help="the lengths at which scoring is checked")
    parser.add_argument("--step-tokens", type=int, help="of each long prompt in a step")
    parser.add_argument("--hint-tokens", type=int)
    parser.add_argument("--tasks", type=int, help="in a step")
    parser.add_argument("--tiny", action="store_true", help="defaults for those five that suit a CPU")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", choices=["auto", *DTYPES])
    return parser


def _sizes(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Sizes:
    changes = {
        "shape": options.shape and Shape(*options.shape),
        "scored_prompts": options.prompt_tokens and tuple(options.prompt_tokens),
        "long_prompt": options.step_tokens,
        "hint_tokens": options.hint_tokens,
        "tasks": options.tasks,
    }
    defaults = TINY if options.tiny else Sizes()
    sizes = replace(defaults, **{name: value for name, value in changes.items() if value is not None})
    shape = sizes.shape
    lengths = [*sizes.scored_prompts, sizes.long_prompt, sizes.hint_tokens]
    if min(*shape.main_sizes, *lengths, sizes.tasks) < 1 or max(lengths) > POSITIONS // 2:
        parser.error(f"sizes must be above 0, and lengths at most {POSITIONS // 2}")
    if shape.width % (2 * shape.heads) or shape.heads % shape.kv_heads or shape.vocabulary < TINY.shape.vocabulary:
        parser.error(
            "in --shape, WIDTH must be a multiple of twice HEADS, HEADS a multiple of KV_HEADS, "
            f"and VOCABULARY at least {TINY.shape.vocabulary}"
        )
    return replace(sizes, short_prompt=min(sizes.short_prompt, sizes.long_prompt))
