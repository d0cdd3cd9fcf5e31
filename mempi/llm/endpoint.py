"""A language model behind an OpenAI-compatible chat endpoint."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from threading import Event
from typing import Any, TypeVar

from mempi.agents.score_cache import ScoreCache
from mempi.errors import MempiError, require
from mempi.llm.completions import Completion, estimate_tokens
from mempi.llm.connection import Connection, EndpointError, PromptRefusedError, PromptTooLongError
from mempi.llm.questions import Question, Tools
from mempi.llm.rate_limiter import RateLimiter
from mempi.llm.replies import THINKING_TOKENS, CutReplies, check_thinking_options, cut_thoughts, reply_from
from mempi.llm.thinking_room import ThinkingRoom, shrinking
from mempi.llm.threads import STOP, in_threads
from mempi.llm.truncation import TruncationWatch
from mempi.llm.usage import Prices, Usage
from mempi.types import Messages, Reply
from mempi.utils.base_url import read_base_url
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

CHECK = Question([{"role": "user", "content": "Say yes."}], max_tokens=16)  # the least that some servers take
PROBE = replace(CHECK, max_tokens=64)  # enough for a model that does not think to end its answer
CHECK_RETRIES = 2
CHECK_BACKOFF_SECONDS = 0.5


class Endpoint:
    """A `LanguageModel` over HTTP, with concurrent requests, rate limits, retries and a count of what is spent.

    Prices are for a million tokens. The key is read from the variable named `api_key_env`, and stored nowhere. A model
    that is seen to think may write `thinking_tokens` more than a caller's `max_tokens`.
    """

    calls_tools = True
    incidental_options = (
        *("api_key_env", "input_price", "output_price", "cached_input_price", "cache_write_price"),
        *("concurrency", "requests_per_minute", "tokens_per_minute", "timeout", "retries", "backoff_seconds"),
    )

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key_env: str = "OPENAI_API_KEY",
        concurrency: int = 16,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        timeout: float = 120.0,
        retries: int = 6,
        backoff_seconds: float = 1.0,
        input_price: float = 0.0,
        output_price: float = 0.0,
        extra_body: Mapping[str, Any] | None = None,
        meter: SpendingMeter | None = None,
        thinking_tokens: int = THINKING_TOKENS,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cached_input_price: float | None = None,
        cache_write_price: float | None = None,
    ) -> None:
        address = read_base_url(base_url, "base_url")
        require(re.fullmatch(r"[A-Z_][A-Z0-9_]*", api_key_env), "api_key_env is the name of a variable, not the key")
        rates = [rate for rate in (requests_per_minute, tokens_per_minute) if rate is not None]
        require(min(concurrency, timeout, *rates) > 0, "an endpoint's concurrency, rates and timeout must be above 0")
        require(min(retries, backoff_seconds) >= 0, "retries and backoff_seconds cannot be negative")
        check_thinking_options(thinking_tokens, chat_template_kwargs)
        extra = dict(extra_body or {})
        if chat_template_kwargs:
            extra["chat_template_kwargs"] = {**extra.get("chat_template_kwargs", {}), **chat_template_kwargs}
        pace = RateLimiter(requests_per_minute, tokens_per_minute)
        self._connection = Connection(model, address, api_key_env, timeout, extra, pace, concurrency)
        self.meter = meter or SpendingMeter()
        priced = input_price or output_price
        require(
            self.meter.max_cost is None or priced,
            f"spending.max_cost needs the input_price and output_price of {model}",
        )
        self.model = model
        self.cache: ScoreCache | None = None  # set by an agent that is declared deterministic
        self.cut_thoughts = cut_thoughts(model, thinking_tokens)
        self._identity = digest(base_url.rstrip("/"), model, extra, thinking_tokens)
        self._thinking = ThinkingRoom(thinking_tokens)
        self.concurrency = concurrency
        self._retries = retries
        self._backoff = backoff_seconds
        self._prices = Prices(input_price, output_price, cached_input_price, cache_write_price)
        self._truncation = TruncationWatch()
        self._truncated_prompts = CutReplies(
            f"the server of {model} silently dropped the start of a prompt, so its reply is not used: give it a larger "
            "context, for Ollama with OLLAMA_CONTEXT_LENGTH"
        )

    def complete(
        self,
        conversations: Sequence[Messages],
        *,
        max_tokens: int,
        temperature: float = 0.0,
        seed: int = 0,
        tools: Tools = (),
    ) -> list[Reply]:
        """A reply to each conversation, requested concurrently. A prompt that the server refuses gets an empty one."""
        ask = partial(self.reply, max_tokens=max_tokens, temperature=temperature, seed=seed, tools=tools)
        replies = self.each(ask, conversations)
        for reply in replies:
            if isinstance(reply, PromptRefusedError):
                log.warning("a prompt gets no reply: %s", reply)
            elif isinstance(reply, Exception):
                raise reply
        return [reply if isinstance(reply, Reply) else Reply("", refused=True) for reply in replies]

    def each(self, job: Callable[[T], R], items: Sequence[T]) -> list[R | Exception]:
        """Runs jobs that send requests, several at once. What stops the run is raised; other errors are returned."""
        return in_threads(job, items, self.concurrency)

    def reply(self, messages: Messages, max_tokens: int, temperature: float, seed: int, tools: Tools = ()) -> Reply:
        """One conversation's reply: from the cache, from the journal of an interrupted run, or from the server.

        Raises `EndpointError` if this request fails for good, and `MempiError` if the run must stop, as for a bad key.
        """
        # A deterministic model's greedy reply is the same for every seed.
        key = digest(self._identity, messages, max_tokens, float(temperature), seed if temperature else 0, tools)
        reply = self.cache.get_reply(key) if self.cache else None
        if reply is None:
            reply = self._think_through(digest(key, seed), Question(messages, max_tokens, temperature, seed, tools))
            if self.cache:
                self.cache.put_reply(key, replace(reply, cost=0.0))
        if reply.cut_thinking:
            self.cut_thoughts.add()
        return reply

    def check(self) -> None:
        """Sends one tiny request, and raises a MempiError with the cause if it fails. An empty reply passes.

        The request is neither metered nor kept, and a spending cap does not stop it.
        """
        try:
            self._connection.send(CHECK, CHECK_RETRIES, min(self._backoff, CHECK_BACKOFF_SECONDS), Event())
        except PromptRefusedError as error:
            raise MempiError(f"{self.model} refuses a test request: {error}; check model and its options") from None
        except EndpointError as error:
            raise MempiError(f"{self.model} does not answer: {error}; check base_url, and that it is up") from None

    def _think_through(self, key: str, question: Question) -> Reply:
        """Asks, and asks again with room if the reply was cut off for want of it."""
        given = self._thinking.given
        reply, room = self._pay(key, question, [*shrinking(given), 0] if given else [0])
        self._thinking.probe_if_unsure(reply, self._probe)
        if not room and self._thinking.would_help(reply):
            try:
                longer, _ = self._pay(f"{key} again", question, shrinking(self._thinking.tokens))
                # A model that turns out not to think is held to the caller's limit, as its later replies will be.
                kept = longer if self._thinking.given else reply
                reply = replace(kept, tokens=reply.tokens + longer.tokens, cost=reply.cost + longer.cost)
            except PromptRefusedError:
                log.debug("%s has no room to think", self.model)
            finally:
                self._thinking.tried = True
        return self._thinking.settled(reply)

    def _probe(self) -> Reply:
        """The reply to a tiny question. Like a check, it is not metered."""
        with suppress(PromptRefusedError):
            return self._send(PROBE, [0], on_timeout=lambda _: None).reply
        return Reply("")

    def _pay(self, key: str, question: Question, rooms: Sequence[int]) -> tuple[Reply, int]:
        """A reply from the journal, or one that is paid for and journaled; and the most room that was asked for it."""
        record = self.meter.journal.take(key)
        if record is None:
            record = {"reply": asdict(self._buy(question, rooms)), "room": rooms[0]}
            self.meter.journal.add(key, record)
        reply = reply_from(record["reply"])
        self._thinking.notice(reply)
        return reply, record["room"]

    def _buy(self, question: Question, rooms: Sequence[int]) -> Reply:
        """A reply to the whole prompt, whose cost is that of every request that it took."""
        costs: list[float] = []

        def bill(usage: Usage) -> None:
            costs.append(self._prices.cost(usage))
            self.meter.add(
                usage.input_tokens, usage.output_tokens, costs[-1], usage.cached_tokens, usage.cache_write_tokens
            )

        def bill_timeout(abandoned: Question) -> None:
            """The server may have finished it, so it counts at its most."""
            bill(Usage(estimate_tokens(abandoned.messages), abandoned.limit))

        def send(asked: Question, rooms: Sequence[int] = (0,)) -> Completion:
            completion = self._send(asked, rooms, bill_timeout)
            bill(completion.usage)
            return completion

        completion = send(question, rooms)
        if self._truncation.was_truncated(question, completion, send):
            self._truncated_prompts.add()
            error = PromptTooLongError(f"the prompt does not fit the context of {self.model}, whose server cut it")
            error.cost = sum(costs)
            raise error
        return replace(completion.reply, cost=sum(costs))

    def _send(self, question: Question, rooms: Sequence[int], on_timeout: Callable[[Question], None]) -> Completion:
        """Sends the question with the first of the rooms that the server accepts."""
        stop = STOP.get() or Event()
        send = partial(
            self._connection.send,
            retries=self._retries,
            backoff=self._backoff,
            stop=stop,
            permit=self.meter.permit,
            on_timeout=on_timeout,
        )
        for room in rooms[:-1]:
            with suppress(PromptRefusedError):
                return send(replace(question, room=room))
        return send(replace(question, room=rooms[-1]))
