"""`mempi-eval`."""

from dataclasses import asdict
from functools import cache
from pathlib import Path

from mempi.agents.spending import Meter
from mempi.bank.bank import Bank
from mempi.errors import MempiError, require
from mempi_configs.schema import EvalConfig
from mempi_eval.assembly import make_memories, open_bank, open_runner
from mempi_eval.command import run_command
from mempi_eval.evaluate import RESULTS, evaluate
from mempi_eval.results import print_table
from mempi_eval.run_folder import BANK, USAGE, claim, folder_for, journal_for, record_run


def compare(config: EvalConfig) -> None:
    run = Path(config.run) if config.run else None
    require(run is None or run.is_dir(), f"run={run} is not a folder")
    meter = Meter(**asdict(config.spending))
    with open_runner(config, [config.split], meter) as runner:

        @cache
        def bank() -> Bank:
            if config.bank:
                return open_bank(Path(config.bank), runner)
            if run:
                return open_bank(run / BANK, runner)
            raise MempiError("a bank is needed: give bank=<a file of hints>, or run=<a training run's folder>")

        memories = make_memories(config, config.memories, run)
        folder = folder_for(config, f"eval-{runner.suite.name}")
        # Any evaluation may replace an earlier one; a training run has other keys, and is refused.
        with claim(folder, config, may_change=asdict(config)):
            meter.keep_in(folder / USAGE)
            with runner.journaled(journal_for(folder, config)):
                results = evaluate(runner, memories, config.split, bank, config.tokenizer, folder, meter)
            record_run(folder, config)
    print_table(results)
    print(f"results: {folder / RESULTS}")


def main() -> None:
    run_command("eval", compare)
