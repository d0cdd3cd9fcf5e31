"""Pickles a user's function, task or result for another node."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle

from mempi.errors import MempiError, first_line


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """cloudpickle would drop the file's name, which errors show. Ray ensures the same Python on every node."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: object, what: str, advice: str) -> bytes:
    """It takes closures, and functions from a script or a notebook. `what` and `advice` go into the error."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise MempiError(f"{what} cannot be sent between Ray's nodes ({first_line(error)}); {advice}") from error
    return file.getvalue()
