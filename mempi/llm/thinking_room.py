"""Finds out from an endpoint's replies whether its model thinks, and so needs more tokens than a caller allows."""

import re
from collections.abc import Callable
from dataclasses import replace
from threading import Lock

from mempi.types import Reply

MIN_ROOM = 256
_ANSWERING = re.compile(r"\W*(?:thought|action|answer|hint)\W{0,3}:", re.IGNORECASE)  # the forms that prompts ask for


class ThinkingRoom:
    """Up to `tokens` more for each reply, once the model has been seen to think.

    Where the chat template opens the thought, a reply that is cut off has no tag, and looks like a long answer. Only a
    reply that ends shows which it was: first that to a tiny question, and failing that, one that is given room.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._thinks = False
        self._answers_at_once = False
        self._probed = False
        self._lock = Lock()
        self.tried = False  # a request has been asked again with room

    @property
    def given(self) -> int:
        """The room for a new request."""
        return self.tokens if self._thinks else 0

    def notice(self, reply: Reply) -> None:
        """Learns from a reply."""
        if reply.thought is not None:
            self._thinks = True
        elif reply.text and not reply.cut:
            self._answers_at_once = True

    def probe_if_unsure(self, reply: Reply, probe: Callable[[], Reply]) -> None:
        """If nothing yet tells whether this reply is a thought, learns from `probe`, which is called only once."""
        with self._lock:
            if self._may_be_thought(reply) and not (self._thinks or self._probed):
                self.notice(probe())
                self._probed = True

    def would_help(self, reply: Reply) -> bool:
        """Whether a request whose reply had no room is worth asking again with it."""
        if not (reply.cut and self.tokens):
            return False
        return reply.thought is not None or (self._may_be_thought(reply) and (self._thinks or not self.tried))

    def settled(self, reply: Reply) -> Reply:
        """The reply, with its text taken for a thought if it was cut off and may be one."""
        return replace(reply, text="", thought=reply.text) if self._may_be_thought(reply) else reply

    def _may_be_thought(self, reply: Reply) -> bool:
        if not reply.cut or reply.thought is not None or reply.calls:
            return False
        if self._thinks:
            return True
        return self.tokens > 0 and not (self._answers_at_once or _ANSWERING.match(reply.text))


def shrinking(room: int) -> list[int]:
    """The rooms to try in turn, since a context window or a server's own limit may not allow the first."""
    return [room, *shrinking(room // 2)] if room >= 2 * MIN_ROOM else [room]
