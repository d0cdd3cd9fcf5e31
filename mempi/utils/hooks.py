"""Optional hooks of plug-ins: their defaults, and catching a misspelt one."""

import logging
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar, cast

from mempi.errors import MempiError

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H", bound="HasHooks")

NEAR_MISS = 0.8  # difflib's ratio: `obsreve` and `end_epsiode` reach it


def optional_hook(method: F) -> F:
    """Marks a base class's method whose absence changes what mempi does, so that `provides` can tell."""
    method.is_optional_hook = True  # type: ignore[attr-defined]
    return method


def provides(plugin: object, hook: str) -> bool:
    """Whether the plug-in has its own version of an optional hook."""
    return hasattr(plugin, hook) and not hasattr(getattr(plugin, hook), "is_optional_hook")


class HasHooks:
    """A direct subclass declares hooks. Its own subclasses cannot define a name that nearly spells one."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[1:]:
            if HasHooks in base.__bases__:
                for mistake in _near_misses(cls, base):
                    raise MempiError(f"{mistake} If it is meant, start it with an underscore.")


def with_defaults(plugin: Any, base: type[H]) -> H:
    """A plug-in need not inherit from its base class. This gives it the hooks that it lacks."""
    if isinstance(plugin, base):
        return plugin
    for mistake in _near_misses(type(plugin), base):
        log.warning("%s", mistake)
    return cast(H, _Defaulted(plugin, base()))


class _Defaulted:
    def __init__(self, plugin: Any, defaults: Any) -> None:
        self._plugin = plugin
        self._defaults = defaults

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin if hasattr(self._plugin, name) else self._defaults, name)


def _near_misses(cls: type, base: type) -> Iterator[str]:
    unused = [hook for hook in vars(base) if not hook.startswith("_") and hook not in vars(cls)]
    if "act" in vars(cls):  # it takes the place of `act_alone`, so a helper may be called `act_one`
        unused = [hook for hook in unused if hook != "act_alone"]
    for name in vars(cls):
        is_new = not name.startswith("_") and not any(hasattr(parent, name) for parent in (base, *cls.__bases__))
        for hook in get_close_matches(name, unused, 1, NEAR_MISS) if is_new else ():
            yield f"{cls.__name__}.{name} is not a hook, and mempi will never use it; did you mean {hook}?"
