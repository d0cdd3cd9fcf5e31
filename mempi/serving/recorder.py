"""A server's side of the feedback store."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mempi.feedback.store import FeedbackStore
from mempi.serving.exploration import Arms

T = TypeVar("T")


class Recorder:
    """Uses the store on a thread of its own. `max_age` is the seconds for which a guidance takes feedback."""

    def __init__(self, store: FeedbackStore, arms: Arms, max_age: float) -> None:
        self.store = store
        self.arms = arms
        self.max_age = max_age
        self._thread = ThreadPoolExecutor(1, "mempi-store")

    async def run(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls one of the store's methods. Calls are made in order, even if their clients leave."""
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments))

    def close(self) -> None:
        """Finishes the calls under way, and closes the store."""
        self._thread.shutdown()
        self.store.close()
