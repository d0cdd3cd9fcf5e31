"""Builds what a `_target_` names, after checking the config against its signature."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from mempi.errors import MempiError, require
from mempi.rollout.base import Rollout
from mempi.utils.imports import locate
from mempi_configs.schema import Plugin


class Passed(str):
    """An object that was given from Python. In a config it reads as its name, and `value` is the object itself."""

    value: Any

    def __new__(cls, value: Any) -> "Passed":
        named = value if hasattr(value, "__qualname__") else type(value)
        passed = super().__new__(cls, f"<{named.__qualname__}>")
        passed.value = value
        return passed

    def __deepcopy__(self, memo: Any) -> "Passed":
        return self

    def __reduce__(self) -> Any:
        return Passed, (self.value,)


def target_of(label: str, node: Plugin) -> Any:
    """The class, function or passed object that the node names."""
    require(isinstance(node, dict) and "_target_" in node, f"{label} needs a _target_")
    name = node["_target_"]
    return name.value if isinstance(name, Passed) else locate(f"{label}._target_", name)


def takes(target: Any, option: str) -> bool:
    """Whether the target can be given that option."""
    receivers = _receivers(target)
    open_ended = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(receivers[-1]).parameters.values())
    return open_ended or option in parameters_of(target)


def takes_by_name(target: Any, option: str) -> bool:
    """Whether the target declares that option, and so would be given it if it is offered."""
    return option in parameters_of(target)


def bind(label: str, node: Plugin, **offered: Any) -> partial[Any]:
    """The target with its options filled in, plus those of `offered` that it takes and the config leaves out."""
    target = target_of(label, node)
    require(callable(target), f"{label}._target_={node['_target_']} is neither a class nor a function")
    parameters = parameters_of(target)
    options = {name: value for name, value in offered.items() if name in parameters}
    for name, value in node.items():
        if name == "_target_":
            continue
        require(takes(target, name), f"{label} has no option {name}; it has: {', '.join(parameters)}")
        if isinstance(value, Passed):
            value = value.value
        elif isinstance(value, dict) and "_target_" in value:
            value = build(f"{label}.{name}", value, **offered)
        if name in parameters:
            expected = parameters[name].annotation
            wording = expected.__name__ if isinstance(expected, type) else expected
            require(accepts(expected, value), f"{label}.{name} must be {wording}, not {value!r:.200}")
        options[name] = value
    return partial(target, **options)


def build(label: str, node: Plugin, **offered: Any) -> Any:
    """The object that the target makes, or the target itself if that is an object passed from Python."""
    if is_instance(node):
        extra = sorted(set(node) - {"_target_"})
        require(not extra, f"{label} was passed as an object, so it takes no options, such as {', '.join(extra)}")
        return node["_target_"].value
    make = bind(label, node, **offered)
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise MempiError(f"{label}: {error}") from error
    return make()


def build_callable(label: str, node: Plugin, **offered: Any) -> Any:
    """For a reward, an advantage or a callback: a function with its options, or an instance of a class."""
    return (build if inspect.isclass(target_of(label, node)) else bind)(label, node, **offered)


def is_instance(node: Plugin) -> bool:
    """Whether the node holds an object that is already built."""
    name = node.get("_target_") if isinstance(node, dict) else None
    return isinstance(name, Passed) and not (inspect.isclass(name.value) or inspect.isroutine(name.value))


def is_own_loop(env: Plugin) -> bool:
    """Whether `env` names a `Rollout`, and not a suite for the Gymnasium loop."""
    if env.get("python") or str(env.get("_target_")).startswith("mempi_envs."):  # those need not be imported here
        return False
    target = target_of("env", env)
    return issubclass(target if inspect.isclass(target) else type(target), Rollout)


def _receivers(target: Any) -> list[Any]:
    """A class that hands its other options on names the receiver, so that those are checked too."""
    return [target, *([target.forwards_to] if hasattr(target, "forwards_to") else [])]


def parameters_of(target: Any) -> dict[str, inspect.Parameter]:
    """The options that a class or function declares, by name."""
    signatures = map(inspect.signature, _receivers(target))
    return {name: each for signature in signatures for name, each in signature.parameters.items()}


def accepts(expected: Any, value: object) -> bool:
    """Whether the value suits the annotation. One that is not of a plain type or a container of them takes anything."""
    if get_origin(expected) in (Union, UnionType):
        return any(accepts(choice, value) for choice in get_args(expected))
    if get_origin(expected) in (list, Sequence):
        return isinstance(value, list) and all(accepts(get_args(expected)[0], item) for item in value)
    if get_origin(expected) in (dict, Mapping):
        return isinstance(value, dict)
    if expected is float:
        return type(value) in (int, float)
    return type(value) is expected if expected in (bool, int, str, NoneType) else True
