"""Builds what a `_target_` names, after checking the config against its signature."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from hydra.utils import get_object

from mempi.errors import MempiError, first_line, require
from mempi_configs.schema import Plugin


def bind(label: str, node: Plugin, **offered: Any) -> Callable[..., Any]:
    """The target with its options filled in, plus those of `offered` that it takes and the config leaves out."""
    require(isinstance(node, dict) and "_target_" in node, f"{label} needs a _target_")
    try:
        target = get_object(node["_target_"])
    except Exception as error:
        raise MempiError(
            f"cannot import {label}._target_={node['_target_']}: {first_line(error.__cause__ or error)}"
        ) from error
    require(callable(target), f"{label}._target_={node['_target_']} is neither a class nor a function")
    parameters = inspect.signature(target).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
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
    if expected is float:
        return type(value) in (int, float)
    return type(value) is expected if expected in (bool, int, str, NoneType) else True
