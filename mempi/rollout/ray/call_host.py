"""What a worker holds in place of a suite when it plays whole episodes: a user's function, or their command."""

import os
import pickle
import traceback
from functools import partial
from typing import Any

from mempi.errors import MempiError, describe
from mempi.rollout.faults import fault_kind_of
from mempi.rollout.ray.pickling import pickled
from mempi.rollout.timed_call import Raised, start_call
from mempi.utils.imports import locate


class CallHost:
    """`function` is a pickle, from the run itself, of a function or of its name. `option` names it in messages."""

    def __init__(self, function: bytes, option: str) -> None:
        self._option = option
        found = self._load(function)
        self._function = locate(option, found) if isinstance(found, str) else found

    def play(self, request: bytes) -> dict[str, Any]:
        """Calls the function in the main thread. Gives its pickled result, or its error with the user's line."""
        arguments, keywords = self._load(request)
        returned = start_call(partial(self._function, *arguments, **keywords), threads=None).result()
        if isinstance(returned, Raised):
            return _failure(returned.error)
        return {"returned": pickled(returned, f"the result of {self._option}", "return plain values")}

    def _load(self, sent: bytes) -> Any:
        try:
            return pickle.loads(sent)
        except Exception as error:
            raise MempiError(
                f"{self._option} or its task cannot be loaded on a Ray node ({describe(error)}). Its modules must be "
                "installed there, or lie in a folder that the nodes share"
            ) from error


def _failure(error: BaseException) -> dict[str, str]:
    if isinstance(error, MempiError):
        raise error
    if os.environ.get("HYDRA_FULL_ERROR"):
        traceback.print_exception(error)
    return {"raised": describe(error), "fault_kind": fault_kind_of(error)}
