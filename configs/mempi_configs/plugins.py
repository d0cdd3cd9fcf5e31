"""Builds what a `_target_` names, after checking the config against its signature."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from mempi.errors import MempiError, require
from mempi.utils.imports import locate
from mempi_configs.schema import Plugin


def bind(label: str, node: Plugin, **offered: Any) -> partial[Any]:
    """The target with its options filled in, plus those of `offered` that it takes and the config leaves out."""
    require(isinstance(node, dict) and "_target_" in node, f"{label} needs a _target_")
    target = locate(f"{label}._target_", node["_target_"])
    require(callable(target), f"{label}._target_={node['_target_']} is neither a class nor a function")
    # A class that hands its other options on names the receiver, so that those are checked too.
    takers = [target, *([target.forwards_to] if hasattr(target, "forwards_to") else [])]
    parameters = {name: each for taker in takers for name, each in inspect.signature(taker).parameters.items()}
    open_ended = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(takers[-1]).parameters.values())
    options = {name: value for name, value in offered.items() if name in parameters}
    for name, value in node.items():
        if isinstance(value, dict) and "_target_" in value:
            value = build(f"{label}.{name}", value, **offered)
        if name in parameters:
            expected = parameters[name].annotation
            wording = expected.__name__ if isinstance(expected, type) else expected
            require(_accepts(expected, value), f"{label}.{name} must be {wording}, not {value!r}")
        if name != "_target_":
            require(name in parameters or open_ended, f"{label} has no option {name}; it has: {', '.join(parameters)}")
            options[name] = value
    return partial(target, **options)


def build(label: str, node: Plugin, **offered: Any) -> Any:
    make = bind(label, node, **offered)
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise MempiError(f"{label}: {error}") from error
    return make()


def _accepts(expected: Any, value: object) -> bool:
    if get_origin(expected) in (Union, UnionType):
        return any(_accepts(choice, value) for choice in get_args(expected))
    if get_origin(expected) in (list, Sequence):
        return isinstance(value, list) and all(_accepts(get_args(expected)[0], item) for item in value)
    if get_origin(expected) in (dict, Mapping):
        return isinstance(value, dict)
    if expected is float:
        return type(value) in (int, float)
    return type(value) is expected if expected in (bool, int, str, NoneType) else True
