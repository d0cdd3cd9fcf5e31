"""What `GET /metrics` tells Prometheus. No label holds anything that a client wrote."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mempi.errors import MempiError
from mempi.serving.adviser import BusyError

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
TOKENS = (4, 8, 16, 32, 64, 128, 256, 512)
VERDICTS = ("given", "abstained", "held-out")
# The first kind that an exception is of names its cause.
CAUSES = {BusyError: "overloaded", MempiError: "refused", asyncio.CancelledError: "abandoned", Exception: "error"}


class ServerMetrics:
    """One server's metrics. `waiting` gives the length of the guide's queue."""

    def __init__(self, waiting: Callable[[], int]) -> None:
        from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram  # of the serve extra

        self._registry = registry = CollectorRegistry()
        Gauge("mempi_waiting_inputs", "Inputs queued for the guide.", registry=registry).set_function(waiting)
        self._seconds = Histogram(
            "mempi_guidance_seconds", "Time to new guidance, the queue included.", buckets=SECONDS, registry=registry
        )
        self._guidance = Counter("mempi_guidance", "New guidance, by verdict.", ["verdict"], registry=registry)
        self._hint_tokens = Histogram("mempi_hint_tokens", "Length of given hints.", buckets=TOKENS, registry=registry)
        self._failures = Counter(
            "mempi_guidance_failures", "Requests for guidance that got none, by cause.", ["cause"], registry=registry
        )
        self._proxied = Counter(
            "mempi_proxied_requests", "Proxied turns, by their x-mempi-hint.", ["verdict"], registry=registry
        )
        self._upstream_failures = Counter(
            "mempi_upstream_failures", "Proxied requests with no reply, a broken one, or a 5xx.", registry=registry
        )
        # A series that starts at 0 has a rate from its first event on.
        for verdict in VERDICTS:
            self._guidance.labels(verdict)
        for cause in CAUSES.values():
            self._failures.labels(cause)

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Times a request to the guide, or counts its failure."""
        started = time.monotonic()
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            self._failures.labels(next(cause for kind, cause in CAUSES.items() if isinstance(error, kind))).inc()
            raise
        self._seconds.observe(time.monotonic() - started)

    def count_guidance(self, verdict: str, hint_tokens: int | None) -> None:
        """Counts what a new conversation got."""
        self._guidance.labels(verdict).inc()
        if hint_tokens is not None:
            self._hint_tokens.observe(hint_tokens)

    def count_proxied(self, verdict: str) -> None:
        """Counts a turn that went through the proxy."""
        self._proxied.labels(verdict).inc()

    def count_upstream_failure(self) -> None:
        """Counts a request that the upstream failed."""
        self._upstream_failures.inc()

    def exposition(self, accept: str) -> tuple[bytes, str]:
        """The reply's body and content type, in the format that the scraper's Accept header asks for."""
        from prometheus_client.exposition import choose_encoder

        encode, content_type = choose_encoder(accept)
        return encode(self._registry), content_type
