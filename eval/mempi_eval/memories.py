"""Builds the memories of a comparison, all at once, so that a wrong option is found before any work is done."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, UnavailableError, require
from mempi.rollout.base import Rollout
from mempi.runtime.identity import identity
from mempi.runtime.run_folder import CONFIG, read_config
from mempi.types import Memory
from mempi.utils.hooks import provides
from mempi.utils.spending import SpendingMeter
from mempi_configs.plugins import build
from mempi_configs.schema import ALL, EvalConfig, RunConfig
from mempi_eval.evaluator import FITTED, LEARNED

log = logging.getLogger(__name__)


@dataclass
class MemorySet:
    """The memories to compare, by name."""

    memories: dict[str, Memory] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)  # for each, the options that shape its results
    notes: list[str] = field(default_factory=list)  # for the reader of the table


def build_memories(
    config: RunConfig,
    names: Sequence[str],
    run: Path | None,
    rollout: Rollout,
    meter: SpendingMeter,
    sources: Mapping[str, str] | None = None,
) -> MemorySet:
    """`run` is the training run that has the guides. Under `memories=[all]`, one that cannot be used is left out."""
    llm = build("llm", config.llm, meter=meter) if config.llm else rollout.language_model
    offered = {"run": run, "seed": config.seed, "llm": llm, "meter": meter, "stage_dir": config.stage_dir}
    shared = {**asdict(config), "memories": None, "compare": {**asdict(config.compare), "baselines": None}}
    shared["sources"] = dict(sources or {})
    built = MemorySet()
    for name in names:
        try:
            built.memories[name] = _memory(name, config.memory[name], rollout, offered)
        except MempiError as error:
            said = str(error) if f"memory.{name}" in str(error) else f"memory.{name}: {error}"
            if not (isinstance(error, UnavailableError) and ALL in config.memories):
                raise MempiError(said) from error
            log.warning("leaving out %s", said)
            built.notes.append(f"Left out {said}")
        built.settings[name] = identity({**shared, "memory": {"its": config.memory[name]}})
    built.notes += _origins(config, run)
    for name in set(config.compare.online) & set(built.memories):
        require(provides(built.memories[name], "observe"), f"{name} does not learn, so it cannot be online")
    return built


def _memory(name: str, node: dict[str, Any], rollout: Rollout, offered: Mapping[str, Any]) -> Any:
    memory = build(f"memory.{name}", node, **offered)
    require(hasattr(memory, "advise"), f"memory.{name} is not a memory: it has no advise method")
    if provides(memory, "wrap") and not rollout.has_turns:
        raise UnavailableError("it acts in the agent's turns, and your agent runs its own loop")
    return memory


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
