"""A comparison as both commands make it: from the config to the memories, their results and the report."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.agents.spending import Meter
from mempi.bank.bank import Bank
from mempi.errors import MempiError, MissingExtraError, require
from mempi.rollout.runner import Runner
from mempi.types import Memory
from mempi_configs.plugins import build
from mempi_configs.schema import ALL, RunConfig
from mempi_eval.evaluate import evaluate
from mempi_eval.run_folder import identity
from mempi_eval.sitting import LEARNED

log = logging.getLogger(__name__)


class Comparison:
    """Builds the memories at once, so that a wrong option is found before any work is done."""

    def __init__(self, config: RunConfig, names: list[str], run: Path | None, agent: Any, meter: Meter) -> None:
        self._config, self._meter = config, meter
        self.memories: dict[str, Memory] = {}
        self._notes: list[str] = []
        llm = build("llm", config.llm, meter=meter) if config.llm else getattr(agent, "language_model", None)
        offered = {"run": run, "seed": config.seed, "llm": llm, "meter": meter, "stage_dir": config.stage_dir}
        for name in names:
            try:
                self.memories[name] = build(f"memory.{name}", config.memory[name], **offered)
            except MempiError as error:
                said = str(error) if f"memory.{name}" in str(error) else f"memory.{name}: {error}"
                if not (isinstance(error, MissingExtraError) and ALL in config.memories):
                    raise MempiError(said) from error
                log.warning("leaving out %s", said)
                self._notes.append(f"Left out {said}")
                continue
            require(hasattr(self.memories[name], "advise"), f"memory.{name} is not a memory: it has no advise method")
        if Path(config.compare.fitted or "").name == LEARNED:
            self._notes.append("These memories were loaded as an earlier stream left them, and may know its tasks.")
        if config.corrupt_bank:
            self._notes.append(f"{config.corrupt_bank:.0%} of the bank's hints were swapped for wrong ones.")
        for name in set(config.compare.online) & set(self.memories):
            require(hasattr(self.memories[name], "observe"), f"{name} does not learn, so it cannot be online")

    def run(self, runner: Runner, bank: Callable[[], Bank], folder: Path) -> dict[str, Any]:
        config = self._config
        shared = {**asdict(config), "memories": None, "compare": {**asdict(config.compare), "baselines": None}}

        def shaped_by(name: str) -> object:
            return identity({**shared, "memory": {"its": config.memory[name]}})

        rules, tokenizer = config.compare, config.tokenizer
        return evaluate(
            runner, self.memories, config.split, bank, tokenizer, folder, self._meter, rules, shaped_by, self._notes
        )
