"""Builds the memories of a comparison, all at once, so that a wrong option is found before any work is done."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, UnavailableError, require
from mempi.models.freeing import keep_loaded
from mempi.rollout.base import Rollout
from mempi.runtime.run_folder import CONFIG, read_config
from mempi.runtime.training_record import TrainingRecord
from mempi.types import LanguageModel, Memory
from mempi.utils.hooks import provides
from mempi.utils.spending import SpendingMeter
from mempi_configs.keys import differences, identity
from mempi_configs.plugins import build, is_instance, takes, target_of
from mempi_configs.schema import ALL, EvalConfig, RunConfig, TrainConfig
from mempi_eval.evaluator import FITTED, LEARNED, can_be_loaded, stored_folder
from mempi_eval.searching import build_memory

log = logging.getLogger(__name__)


@dataclass
class MemorySet:
    """The memories to compare, by name."""

    memories: dict[str, Memory] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # for each, the options that shape its results
    notes: list[str] = field(default_factory=list)  # for the reader of the table
    passed: set[str] = field(default_factory=set)  # those given as objects, whose state no setting shows
    run: Path | None = None  # the training run that has the guides
    bank_run: Path | None = None  # the one that has the bank, unless a file takes its place
    llm: LanguageModel | None = None  # the one that they were offered


def build_memories(
    config: RunConfig,
    names: Sequence[str],
    run: Path | None,
    rollout: Rollout,
    meter: SpendingMeter,
    sources: Mapping[str, str] | None = None,
) -> MemorySet:
    """`run` is the training run that has the guides. Under `memories=[all]`, one that cannot be used is left out."""
    keep_loaded(rollout.language_model)
    llm = build("llm", config.llm, meter=meter) if config.llm else rollout.language_model
    offered = {"run": run, "seed": config.seed, "llm": llm, "meter": meter, "stage_dir": config.stage_dir}
    offered["training_record"] = _training_record(config, run)
    built = MemorySet(run=run, bank_run=None if config.bank else run, llm=llm)
    for name in names:
        try:
            memory = _memory(name, config.memory[name], rollout, offered)
            _check_stored(config, name, memory)
            built.memories[name] = memory
        except MempiError as error:
            said = str(error) if f"memory.{name}" in str(error) else f"memory.{name}: {error}"
            if not (isinstance(error, UnavailableError) and ALL in config.memories):
                raise MempiError(said) from error
            log.warning("leaving out %s", said)
            built.notes.append(f"Left out {said}")
            continue
        if is_instance(config.memory[name]):
            built.passed.add(name)
        built.settings[name] = _settings(config, name, sources or {})
    built.notes += _origins(config, run)
    for name in set(config.compare.online) & set(built.memories):
        require(provides(built.memories[name], "observe"), f"{name} does not learn, so it cannot be online")
    return built


def _training_record(config: RunConfig, run: Path | None) -> TrainingRecord | None:
    """A run that is about to be trained has not written its config yet."""
    return TrainingRecord(run, asdict(config)) if run and isinstance(config, TrainConfig) else TrainingRecord.read(run)


def _settings(config: RunConfig, name: str, sources: Mapping[str, str]) -> dict[str, Any]:
    """What shapes one memory's results. Correcting another memory must not have this one played again."""
    node = config.memory[name]
    unrelated = {"memories": None, "memory_models": None, "spending": None}  # the node has the models that it uses
    if not takes_llm(name, node):
        unrelated["llm"] = None
    own_sources = {
        key: value
        for key, value in sources.items()
        if f"{key}.".startswith(f"memory.{name}.") or key.split(".")[0] not in ("memory", *unrelated)
    }
    rules = {**asdict(config.compare), "baselines": None}
    return identity({**asdict(config), **unrelated, "compare": rules, "memory": {"its": node}, "sources": own_sources})


def takes_llm(name: str, node: dict[str, Any]) -> bool:
    """Whether the memory, or a part of it, is given the comparison's `llm`."""
    if is_instance(node):
        return False
    parts = [value for value in node.values() if isinstance(value, dict) and "_target_" in value]
    direct = "llm" not in node and takes(target_of(f"memory.{name}", node), "llm")
    return direct or any(takes_llm(name, part) for part in parts)


def _check_stored(config: RunConfig, name: str, memory: Any) -> None:
    fitted = config.compare.fitted
    if fitted and can_be_loaded(memory) and not stored_folder(fitted, name).is_dir():
        kind = UnavailableError if stored_folder(fitted, name).parent.is_dir() else MempiError
        raise kind(f"compare.fitted={fitted} holds no {FITTED}/{name}")


def _memory(name: str, node: dict[str, Any], rollout: Rollout, offered: Mapping[str, Any]) -> Any:
    memory = build_memory(f"memory.{name}", node, offered)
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
    if evaluating and run and (run / CONFIG).exists() and (share := read_config(run / CONFIG)["corrupt_bank"]):
        yield f"The run was trained with {share:.0%} of its bank's hints swapped for wrong ones."
    if not config.compare.fitted:
        return
    given = Path(config.compare.fitted)
    record = (given.parent if given.name in (FITTED, LEARNED) else given) / CONFIG
    stored = read_config(record) if record.exists() else {}
    world = {"env": config.env, "mix": config.mix}
    if given.name == LEARNED:
        yield "These memories were loaded as an earlier stream left them, and may know its tasks."
    if differences({group: stored.get(group) for group in world}, world):
        yield "These memories were fitted in another environment."
