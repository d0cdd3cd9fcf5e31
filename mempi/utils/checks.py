"""Checks of options, whose errors name the option as a user writes it."""

import math

from mempi.errors import require


def check_range(
    config: object, prefix: str, names: str, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Each of the space-separated fields is None or lies in the range. With `above`, `low` itself is refused."""
    rule = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
    for name in names.split():
        value = getattr(config, name)
        fine = value is None or (math.isfinite(value) and low <= value <= high and not (above and value == low))
        require(fine, f"{prefix}{name} must be {rule}, not {value}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Raises a MempiError that lists the choices, unless the option's value is one of them."""
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
