"""A comparison as both commands make it: from the config to the memories, their results and the report."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.bank.bank import Bank
from mempi.errors import MempiError, MissingExtraError, require
from mempi.rollout.scheduler import Runner
from mempi.types import Memory
from mempi.utils.spending import Meter
from mempi_configs.plugins import build
from mempi_configs.schema import ALL, EvalConfig, RunConfig
from mempi_eval.evaluate import evaluate
from mempi_eval.identity import identity
from mempi_eval.run_folder import CONFIG, read_config
from mempi_eval.sitting import FITTED, LEARNED

log = logging.getLogger(__name__)


class Comparison:
    """Builds the memories at once, so that a wrong option is found before any work is done."""

    def __init__(self, config: RunConfig, names: list[str], run: Path | None, agent: Any, meter: Meter) -> None:
        self._config = config
        self._meter = meter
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
        self._notes += _origins(config, run)
        for name in set(config.compare.online) & set(self.memories):
            require(hasattr(self.memories[name], "observe"), f"{name} does not learn, so it cannot be online")

    def run(
        self,
        runner: Runner,
        bank: Callable[[], Bank],
        folder: Path,
        then: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> dict[str, Any]:
        config = self._config
        shared = {**asdict(config), "memories": None, "compare": {**asdict(config.compare), "baselines": None}}

        def shaped_by(name: str) -> object:
            return identity({**shared, "memory": {"its": config.memory[name]}})

        rules = config.compare
        tokenizer = config.tokenizer
        return evaluate(
            runner,
            self.memories,
            config.split,
            bank,
            tokenizer,
            folder,
            self._meter,
            rules,
            shaped_by,
            self._notes,
            then,
        )


def _origins(config: RunConfig, run: Path | None) -> Iterator[str]:
    """What a reader should know of where the bank and the loaded memories come from."""
    evaluating = isinstance(config, EvalConfig)
    if config.corrupt_bank:
        spared = " for the baselines; the guides were not trained on them" if evaluating else ""
        yield f"{config.corrupt_bank:.0%} of the bank's hints were swapped for wrong ones{spared}."
    if evaluating and run and (run / CONFIG).exists() and (share := read_config(run / CONFIG).get("corrupt_bank")):
        yield f"The run was trained with {share:.0%} of its bank's hints swapped for wrong ones."
    if not config.compare.fitted:
        return
    given = Path(config.compare.fitted)
    record = (given.parent if given.name in (FITTED, LEARNED) else given) / CONFIG
    worlds = [
        identity({key: each.get(key) for key in ("env", "mix")})
        for each in (asdict(config), read_config(record) if record.exists() else {})
    ]
    if given.name == LEARNED:
        yield "These memories were loaded as an earlier stream left them, and may know its tasks."
    if worlds[0] != worlds[1]:
        yield "These memories were fitted in another environment, and nothing checks that they never met these tasks."
