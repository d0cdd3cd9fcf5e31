"""Reads the reward and the flags of an environment's step, whatever types it gives them in."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from mempi.errors import MempiError

FLAG_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "none": False, "": False}
MAX_KEYS_SHOWN = 12
MAX_CHARS_SHOWN = 40


def read_reward(reward: object) -> float:
    """The reward as a float. One that is not a finite number raises a ValueError, which makes the episode a fault."""
    try:
        number = float(_scalar(reward))
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"the reward is {outline(reward)}, not a number") from None
    if not math.isfinite(number):
        raise ValueError(f"the reward is {number}")
    return number


def read_flag(name: str, value: object) -> bool:
    """A flag given as a bool, 0 or 1, a word such as "False", or an array of one of these. None is false."""
    flag = _as_flag(_scalar(value))
    if flag is None:
        raise MempiError(f"the environment's {name} must be True or False, not {outline(value)}")
    return flag


def is_plain_win(last_reward: float, total_reward: float) -> bool:
    """Whether an episode that terminated without stating its outcome was won.

    Only a last reward of 1 plainly says so. Another positive one may be partial credit, or a point among many.
    """
    if last_reward <= 0:
        return False
    if math.isclose(last_reward, 1, rel_tol=1e-6) and total_reward <= 1 + 1e-6:
        return True
    raise MempiError(
        f"an episode ended with a reward of {last_reward:g} and a total of {total_reward:g}, which may or may not be a "
        'success. State it in info["success"], or with env=gym or env=openenv give the total reward of a success as '
        "env.success_reward"
    )


def reports_error(value: object) -> bool:
    """Whether `info["error"]` reports one. Besides a flag, it may be a message, a code or a list of them."""
    value = _scalar(value)
    if isinstance(value, list | tuple):
        return any(map(reports_error, value))
    flag = _as_flag(value)
    return bool(value) if flag is None else flag


def outline(value: object) -> str:
    """For a message: a short value itself, and of any other its keys, or its type and size."""
    if isinstance(value, Mapping):
        keys = [f"{key!r:.{MAX_CHARS_SHOWN}}" for key in value]
        shown = keys[:MAX_KEYS_SHOWN] + ["…"] * (len(keys) > MAX_KEYS_SHOWN)
        return f"a dict with the keys {', '.join(shown)}" if keys else "an empty dict"
    if value is None or isinstance(value, str | Real):
        return f"{value!r:.{MAX_CHARS_SHOWN}}"
    kind = f"a value of type {type(value).__name__}"
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return f"{kind} and shape {tuple(shape)}"
    return f"{kind} and length {len(value)}" if isinstance(value, list | tuple | bytes) else kind


def _scalar(value: Any) -> Any:
    """The only element of an array or a tensor. From a worker process, either comes as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return value


def _as_flag(value: object) -> bool | None:
    if isinstance(value, str):
        return FLAG_WORDS.get(value.strip().lower())
    return bool(value) if value is None or (isinstance(value, Real) and value in (0, 1)) else None
