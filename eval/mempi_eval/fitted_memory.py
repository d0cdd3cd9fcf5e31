"""Opens a memory that a comparison fitted and saved, without that comparison's environment."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from mempi.errors import require
from mempi.memory.base import BaseMemory
from mempi.memory.llm_hints import needed
from mempi.runtime.run_folder import CONFIG, read_config
from mempi.runtime.training_record import TrainingRecord
from mempi.types import Context, LanguageModel, Task
from mempi.utils.hooks import provides, with_defaults
from mempi.utils.spending import SpendingMeter
from mempi_configs.plugins import build
from mempi_configs.schema import CompareConfig
from mempi_eval.evaluator import FITTED, LEARNED, can_be_loaded
from mempi_eval.searching import build_memory


def is_saved_memory(folder: Path) -> bool:
    """Whether the path has the form `<run>/memories/<name>`, or `<run>/learned/<name>`."""
    return folder.resolve().parent.name in (FITTED, LEARNED)


def open_fitted_memory(folder: Path, device: str, dtype: str) -> tuple[BaseMemory, dict[str, Any]]:
    """The memory, with the options of the run that saved it, and that run's config.

    It must be one that only advises, before the agent's one attempt.
    """
    folder = folder.resolve()
    name = folder.name
    run = folder.parents[1]
    saved = sorted(path.name for path in folder.parent.glob("[!.]*"))
    require(folder.exists(), f"{folder.parent} holds no {name}; it has: {', '.join(saved) or 'nothing'}")
    require((run / CONFIG).is_file(), f"{run} has no {CONFIG}, which holds the memory's options; copy it there too")
    config = _on_device(read_config(run / CONFIG), {"device": device, "dtype": dtype})
    require(name in config["memory"], f"{run / CONFIG} has no memory.{name}, so its options are not known")
    rules = {key: value for key, value in config.get("compare", {}).items() if key in ("attempts", "retrying")}
    require(
        CompareConfig(**rules).attempts_for(name) == 1,
        f"{name} works by having the agent try again, and a server gives one hint for a conversation",
    )
    training_run = Path(config["run"]) if config.get("run") else run
    meter = SpendingMeter()
    offered = {
        "run": training_run,
        "training_record": TrainingRecord.read(training_run),
        "seed": config["seed"],
        "llm": _OnFirstUse(lambda: _language_model(config, meter)),
        "meter": meter,
        "stage_dir": config.get("stage_dir"),
    }
    memory = with_defaults(build_memory(f"memory.{name}", config["memory"][name], offered), BaseMemory)
    require(not provides(memory, "wrap"), f"{name} acts in the agent's turns, and a server can only give hints")
    require(can_be_loaded(memory), f"{name} cannot be served, as it has no load method")
    memory.load(folder)
    memory.open()
    # Many load a model or build an index only when asked. That should not delay, or fail, the first real request.
    memory.advise([Context(Task("trial", "Begin."), "")])
    return memory, config


def _on_device(node: Any, placement: Mapping[str, str]) -> Any:
    """The config, with this machine's device and precision wherever it names the run's."""
    if not isinstance(node, dict):
        return node
    return {key: placement.get(key) or _on_device(value, placement) for key, value in node.items()}


def _language_model(config: Mapping[str, Any], meter: SpendingMeter) -> LanguageModel:
    """The one that the comparison lent its memories: `llm`, or else the agent's."""
    if config.get("llm"):
        return needed(build("llm", config["llm"], meter=meter))
    label = "eval_agent" if config.get("eval_agent") else "agent"
    return needed(getattr(build(label, config[label], meter=meter), "language_model", None))


class _OnFirstUse:
    """Stands for a language model. Most memories that take one use it only while they are fitted."""

    releasable = False

    def __init__(self, make: Callable[[], LanguageModel]) -> None:
        self._make = make

    @cached_property
    def _model(self) -> LanguageModel:
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)
