"""Chooses among listed values of a memory's options on the validation split, for a memory that takes one of each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mempi.errors import require
from mempi.memory.base import BaseMemory
from mempi.memory.baseline_base import Baseline, count_candidates, search_options
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Episode
from mempi.utils.files import read_json, write_json
from mempi.utils.hooks import provides, with_defaults
from mempi.utils.own_files import OwnFiles
from mempi_configs.plugins import accepts, bind, build, is_instance, parameters_of, target_of
from mempi_configs.schema import Plugin
from mempi_eval.evaluator import can_be_loaded, needs_bank

FORMAT = 1
SEARCHED = "searched.json"


def build_memory(label: str, node: Plugin, offered: Mapping[str, Any]) -> Any:
    """The memory that the node names, inside a search if it is given a list where it takes one value."""
    choices = {} if is_instance(node) else _listed(target_of(label, node), node)
    if not choices:
        return build(label, node, **offered)
    for name, values in choices.items():
        for value in values:  # a wrong type is found before any work is done
            bind(label, {"_target_": node["_target_"], name: value})
    return SearchedMemory(label, choices, lambda chosen: build(label, {**node, **chosen}, **offered))


class SearchedMemory:
    """Stands for the memory that `make` builds from the values in use, and has whichever hooks that one has.

    Each candidate is built, fitted and validated in turn, so only one is held at a time. The winner is fitted again,
    unless it came last.
    """

    def __init__(self, label: str, choices: Mapping[str, list[Any]], make: Callable[[dict[str, Any]], Any]) -> None:
        self._label = label
        self._choices = choices
        self._make = make
        self._chosen = {name: values[0] for name, values in choices.items()}
        self._tried: list[dict[str, Any]] = []
        self._built_with = dict(self._chosen)
        self._is_fitted = False
        plain = make(self._chosen)
        require(hasattr(plain, "advise"), f"{label} is not a memory: it has no advise method")
        self._memory = with_defaults(plain, BaseMemory)
        self.needs_bank = needs_bank(self._memory)
        if can_be_loaded(self._memory) or not provides(self._memory, "fit"):
            self.load = self._load

    @property
    def settings(self) -> dict[str, Any]:
        """The values that were chosen, with those that the memory chose itself."""
        return {**self._chosen, **self._memory.settings}

    @property
    def tried(self) -> list[Mapping[str, Any]]:
        """Every candidate with its success on validation."""
        return [*self._tried, *self._memory.tried]

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int | None:
        """Each candidate is fitted and validated, and the winner is fitted again."""
        to_fit = self._memory.episodes_to_fit(train_tasks, validation_tasks, attempts)
        if to_fit is None:
            return None
        candidates = count_candidates(self._choices)
        return (candidates + 1) * to_fit + candidates * validation_tasks * attempts

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Searches one option after another, and leaves the best candidate fitted."""

        def validate() -> Sequence[Episode]:
            self._fit_chosen(bank, play)
            self._memory.open()
            self._memory.attach(play)
            return play(self._memory, "validation")

        self._tried = search_options(self._label, self._choices, self._chosen, validate)
        self._fit_chosen(bank, play)

    def save(self, folder: Path) -> None:
        """Writes the choice beside whatever the memory saves."""
        self._memory.save(folder)
        if folder.is_file():
            return
        with OwnFiles(folder, lambda _: [SEARCHED]).writing([SEARCHED]):
            write_json(folder / SEARCHED, {"format": FORMAT, "chosen": self._chosen, "tried": self._tried})

    def attach(self, play: TrainingRollouts) -> None:
        """Also kept for the memory that `load` builds."""
        self._play = play
        self._memory.attach(play)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "load":
            raise AttributeError(name)
        return getattr(self._memory, name)

    def _load(self, folder: Path) -> None:
        names = " and ".join(self._choices)
        mismatch = f"{folder} was not fitted with a list for {names}; give the values that it was fitted with"
        require((folder / SEARCHED).is_file(), mismatch)
        record = read_json(folder / SEARCHED, FORMAT)
        require(isinstance(record.get("chosen"), dict) and record["chosen"].keys() == self._chosen.keys(), mismatch)
        self._chosen.update(record["chosen"])
        self._tried = list(record.get("tried", ()))
        self._build_chosen()
        if hasattr(self, "_play"):
            self._memory.attach(self._play)
        if can_be_loaded(self._memory):
            self._memory.load(folder)

    def _build_chosen(self) -> None:
        if self._built_with != self._chosen:
            self._memory.close()
            self._memory = with_defaults(self._make(self._chosen), BaseMemory)
            self._built_with = dict(self._chosen)
            self._is_fitted = False

    def _fit_chosen(self, bank: Bank, play: TrainingRollouts) -> None:
        self._build_chosen()
        if not self._is_fitted:
            self._memory.fit(bank, play)
            self._is_fitted = True


def _listed(target: Any, node: Plugin) -> dict[str, list[Any]]:
    if not callable(target):
        return {}
    parameters = parameters_of(target)
    with suppress(Exception):  # annotations that are strings may name what only a type checker imports
        parameters |= inspect.signature(target, eval_str=True).parameters
    takes_lists = inspect.isclass(target) and issubclass(target, Baseline)
    return {
        name: values
        for name, values in node.items()
        if isinstance(values, list) and values and name in parameters
        if _takes_one(parameters[name], values, takes_lists)
    }


def _takes_one(parameter: inspect.Parameter, values: list[Any], takes_lists: bool) -> bool:
    """By its annotation, or without one by its default. A `Baseline` searches what it is given itself."""
    if parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        return not accepts(parameter.annotation, values) and not accepts(parameter.annotation, [])
    return isinstance(parameter.default, int | float | str) and not takes_lists
