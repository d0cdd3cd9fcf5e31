"""What a run shows at the foot of a terminal while it works. Anywhere else, there are only log lines."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mempi.runtime.process import ConsoleHandler
from mempi.utils.progress import Progress, duration
from mempi.utils.spending import SpendingMeter
from mempi.utils.text import one_line

BRIEF_SECONDS = 1.0  # work that is younger has no bar, or bars would flicker
STEP_FIGURES = {"reward": "reward", "success_speak": "success with a hint", "success_abstain": "without"}
GUIDE_FIGURES = {"speak_rate": "speak rate", "hint_tokens": "hint tokens", "kl": "KL"}
VALIDATION_FIGURES = {"success": "success", "success_abstain": "with no hints", "speak_rate": "speak rate"}


class LiveView:
    """A bar for the run's `stages`, bars for the work under way, Stage 2's latest figures and hints, and the spend.

    It is a step callback too, which is how it hears of Stage 2.
    """

    def __init__(self, stages: Sequence[str], meter: SpendingMeter) -> None:
        self._stages = list(stages)
        self._meter = meter
        self._stage = 0
        self._started = time.monotonic()
        self._latest: dict[str, tuple[int, Mapping[str, Any]]] = {}
        self._showing = ExitStack()

    def __enter__(self) -> "LiveView":
        console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        owns_the_log = any(isinstance(each, ConsoleHandler) for each in logging.getLogger("mempi").handlers)
        if owns_the_log and sys.stderr.isatty() and console.is_interactive:
            live = Live(
                self, console=console, transient=True, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()
            )
            self._showing.enter_context(_as_the_only_bars())
            self._showing.enter_context(live)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Clears the view, before the results are printed."""
        self._showing.close()

    def begin(self, stage: str) -> None:
        """The run has reached that one of its `stages`."""
        self._stage = self._stages.index(stage)
        self._latest = {}

    def __call__(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        self._latest = {**self._latest, stage: (step, metrics)}  # a new one, as another thread draws

    def __rich__(self) -> RenderableType:
        lines = Table.grid(expand=True)
        lines.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
        for line in self._lines():
            lines.add_row(line)
        return Group(Text(), self._bars(), lines)

    def _bars(self) -> Table:
        now = time.monotonic()
        table = Table.grid(padding=(0, 1), expand=True)
        for share in (4, 2, 6):
            table.add_column(ratio=share, no_wrap=True, overflow="ellipsis")
        count = len(self._stages)
        so_far = f"part {self._stage + 1} of {count}, {duration(now - self._started)} so far"
        table.add_row(Text(self._stages[self._stage], "bold"), ProgressBar(count, self._stage), Text(so_far))
        work = [each for each in Progress.under_way() if each.started >= self._started]
        for each in [each for each in work if now - each.started > BRIEF_SECONDS][:2]:
            left = each.seconds_left()
            said = [f"{each.done:,}/{each.total:,}", f"about {duration(left)} left" if left else "", each.note]
            bar = ProgressBar(each.total, each.done)
            table.add_row(Text(f"  {one_line(each.label)}"), bar, Text(", ".join(filter(None, said))))
        return table

    def _lines(self) -> Iterator[Text]:
        latest = self._latest
        step, metrics = latest.get("reinforce", (0, {}))
        if metrics:
            yield Text(f"step {step}: {_figures(metrics, STEP_FIGURES)}")
            yield Text(f"  {_figures(metrics, GUIDE_FIGURES)}")
        if "validation" in latest:
            validated, found = latest["validation"]
            yield Text(f"validation at step {validated}: {_figures(found, VALIDATION_FIGURES)}")
        if (spent := self._meter.spent)["requests"]:
            cap = "" if self._meter.max_cost is None else f" of {self._meter.max_cost:g}"
            tokens = spent["input_tokens"] + spent["output_tokens"]
            yield Text(f"spent: {spent['requests']:,.0f} requests, {tokens:,.0f} tokens, cost {spent['cost']:.2f}{cap}")
        for sample in metrics.get("samples", ()):
            yield Text(f"task: {one_line(sample['task'][:500])}", "dim")
            yield Text(f"{sample['reward']:+.2f} {one_line(sample['hint'] or '(no hint)')}", "cyan")


def _figures(metrics: Mapping[str, Any], names: Mapping[str, str]) -> str:
    shown = {name: metrics[key] for key, name in names.items() if metrics.get(key) is not None}
    return ", ".join(f"{name} {value:{'.3g' if name == 'KL' else '.2f'}}" for name, value in shown.items())


@contextmanager
def _as_the_only_bars() -> Iterator[None]:
    """Under a live view, each frame of a library's own bar would become a line."""
    from transformers.utils import logging as library  # slow to import

    with ExitStack() as stack:
        if library.is_progress_bar_enabled():
            library.disable_progress_bar()
            stack.callback(library.enable_progress_bar)
        Progress.is_drawn = True
        stack.callback(setattr, Progress, "is_drawn", False)
        yield
