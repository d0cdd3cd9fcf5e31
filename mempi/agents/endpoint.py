"""A language model behind an OpenAI-compatible chat endpoint."""

import json
import logging
import os
import random
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from email.utils import parsedate_to_datetime
from functools import partial
from threading import Event
from time import time
from typing import Any, TypeVar
from urllib.parse import urlsplit

from mempi.agents.rate_limiter import RateLimiter
from mempi.agents.threads import in_threads
from mempi.errors import MempiError, SpendingCapError, require, require_extra
from mempi.types import Messages, Reply, ToolCall
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
Tools = Sequence[Mapping[str, Any]]

MAX_WAIT_SECONDS = 300.0
CHECK_RETRIES = 2
CHECK_TOKENS = 16  # the least that some servers take
MIN_SECRET_CHARS = 7  # a shorter key is a placeholder, such as x or EMPTY, and hiding it would garble messages
CHARS_PER_TOKEN = 4  # for pacing, and for servers that report no usage
_OVERFLOW = re.compile(
    r"context.{0,20}(length|window|size)|too (long|large|many tokens)|maximum model length|input token count", re.I
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|(spend|organization_usage)_limit_exceeded"
)


class EndpointError(Exception):
    """A request failed for good; the episode behind it is a fault."""


class PromptRefusedError(EndpointError):
    """The server is well, and will not take this prompt."""


class PromptTooLongError(PromptRefusedError):
    """The prompt is over the context window or another size limit, so a shorter one may succeed."""


class Endpoint:
    """A `LanguageModel` over HTTP, with concurrent requests, rate limits, retries and a count of what is spent.

    Prices are for a million tokens. The key is read from the variable named `api_key_env`, and stored nowhere.
    """

    calls_tools = True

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
    ) -> None:
        require_extra("openai", "openai")
        import openai

        require(re.fullmatch(r"https?://[^/@?\s]+(/[^?\s]*)?", base_url), "base_url must look like http://host:port/v1")
        require(re.fullmatch(r"[A-Z_][A-Z0-9_]*", api_key_env), "api_key_env is the name of a variable, not the key")
        rates = [rate for rate in (requests_per_minute, tokens_per_minute) if rate is not None]
        require(min(concurrency, timeout, *rates) > 0, "an endpoint's concurrency, rates and timeout must be above 0")
        require(min(retries, backoff_seconds, input_price, output_price) >= 0, "retries and prices cannot be negative")
        self.meter = meter or SpendingMeter()
        priced = input_price or output_price
        require(
            self.meter.max_cost is None or priced,
            f"spending.max_cost needs the input_price and output_price of {model}",
        )
        self.model = model
        self._base_url = base_url
        self._host = urlsplit(base_url).netloc
        self._key_name = api_key_env
        self._key = os.environ.get(api_key_env, "").strip()
        self._client = openai.OpenAI(base_url=base_url, api_key=self._key or "none", timeout=timeout, max_retries=0)
        self._concurrency = concurrency
        self._retries = retries
        self._backoff = backoff_seconds
        self._prices = (input_price, output_price)
        self._extra = dict(extra_body or {})
        self._limiter = RateLimiter(requests_per_minute, tokens_per_minute)
        self._stop = Event()
        self._refused: set[str] = set()  # options that this server has rejected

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
        return [reply if isinstance(reply, Reply) else Reply("") for reply in replies]

    def each(self, job: Callable[[T], R], items: Sequence[T]) -> list[R | Exception]:
        """Runs jobs that send requests, several at once. What stops the run is raised; other errors are returned."""
        self._stop = Event()
        return in_threads(job, items, self._concurrency, self._stop)

    def reply(self, messages: Messages, max_tokens: int, temperature: float, seed: int, tools: Tools = ()) -> Reply:
        """One conversation's reply. It retries with exponential backoff, and drops options that the server rejects.

        Raises `EndpointError` if this request fails for good, and `MempiError` if the run must stop, as for a bad key.
        A reply that an interrupted run has paid for comes from the meter's journal.
        """
        key = digest(self._base_url, self.model, messages, max_tokens, temperature, seed, tools, self._extra)
        if record := self.meter.journal.take(key):
            return Reply(**{**record, "calls": tuple(ToolCall(**call) for call in record["calls"])})
        reply, used, made = self._send(messages, max_tokens, temperature, seed, tools)
        self.meter.journal.add(key, asdict(reply))
        self.meter.add(used, made, (used * self._prices[0] + made * self._prices[1]) / 1e6)
        return reply

    def check(self) -> None:
        """Sends one tiny request, and raises a MempiError with the cause if it fails. An empty reply passes.

        The request is neither metered nor kept, and a spending cap does not stop it.
        """
        try:
            self._send([{"role": "user", "content": "Say yes."}], CHECK_TOKENS, 0.0, 0, (), checking=True)
        except PromptRefusedError as error:
            raise MempiError(f"{self.model} refuses a test request: {error}; check model and extra_body") from None
        except EndpointError as error:
            raise MempiError(f"{self.model} does not answer: {error}; check base_url, and that it is up") from None

    def _send(
        self, messages: Messages, max_tokens: int, temperature: float, seed: int, tools: Tools, checking: bool = False
    ) -> tuple[Reply, int, int]:
        """The reply, and the tokens read and written."""
        import openai

        stop = Event() if checking else self._stop
        retries = CHECK_RETRIES if checking else self._retries
        backoff = min(self._backoff, 0.5) if checking else self._backoff
        failures = 0
        suspects = set[str]()
        while True:
            self._limiter.wait_turn(_estimate(messages) + max_tokens, stop)
            if not checking:
                self.meter.permit()
            if stop.is_set():
                raise EndpointError("stopped")
            options = _options(max_tokens, temperature, seed, self._refused | suspects)
            try:
                reply = self._request(messages, {**options, "tools": tools} if tools else options)
                # An error may name an option only because it echoes the request; this success is the proof.
                for name in suspects - self._refused:
                    log.warning("%s rejects the option %s; going on without it", self._host, name)
                self._refused |= suspects
                return reply
            except openai.APIStatusError as error:
                cause = self._scrub(f"HTTP {error.status_code} from {self._host}: {error.response.text}")
                if suspect := self._blame(error, cause, options):
                    suspects.add(suspect)
                    continue
            except (openai.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
                cause = self._scrub(f"no usable reply from {self._host}: {type(error).__name__}: {error}")
            if (failures := failures + 1) > retries:
                raise EndpointError(cause)
            if failures > 2:
                log.warning("trying again after %s", cause)
            stop.wait(min(backoff * 2 ** (failures - 1), MAX_WAIT_SECONDS) * random.uniform(0.75, 1.25))

    def _request(self, messages: Any, options: Mapping[str, Any]) -> tuple[Reply, int, int]:
        import openai

        create = self._client.chat.completions.with_raw_response.create
        try:
            body = json.loads(create(model=self.model, messages=messages, extra_body=self._extra, **options).content)
        except openai.BadRequestError as error:
            # OpenAI may answer 400, and not with an empty message, when a model thinks until its limit.
            if "max_tokens or model output limit was reached" not in error.response.text:
                raise
            limit = options.get("max_tokens") or options["max_completion_tokens"]
            body = {"choices": [{"message": {"content": ""}}], "usage": {"completion_tokens": limit}}
        choice = body["choices"][0]
        usage = body.get("usage") or {}
        content = choice["message"].get("content")
        used = int(usage.get("prompt_tokens") or _estimate(messages))
        made = int(usage.get("completion_tokens") or len(str(content or "")) // CHARS_PER_TOKEN)
        calls = tuple(map(_call, choice["message"].get("tool_calls") or ()))
        return Reply("" if calls and content is None else _text(choice), used + made, calls), used, made

    def _blame(self, error: Any, cause: str, options: Mapping[str, Any]) -> str | None:
        """An option to try without, or None to try again later. Raises where another try cannot help."""
        status = error.status_code
        said = error.response.text
        if status == 402 or _NO_CREDIT.search(said):
            raise SpendingCapError(f"the account has run out of credit. Finished work is saved. {cause}")
        if status in (401, 403, 404):
            advice = "base_url and model" if status == 404 else f"the key in ${self._key_name}"
            raise MempiError(f"{cause}; check {advice}")
        if status == 429 and "Request too large" in said:  # it alone is over a minute's tokens, so waiting cannot help
            raise PromptTooLongError(cause)
        if status in (408, 409, 429) or status >= 500:
            self._limiter.pause(_retry_after(error.response.headers))
            return None
        if status == 413 or _OVERFLOW.search(said):
            raise PromptTooLongError(cause)
        for name in options:
            if name != "max_completion_tokens" and re.search(rf"\b{name}\b", said):
                return name
        raise PromptRefusedError(cause)

    def _scrub(self, text: str) -> str:
        if len(self._key) >= MIN_SECRET_CHARS:
            text = text.replace(self._key, "[key]")
        return " ".join(text.split())[:300]


def _call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or "{}"  # some servers send the object itself
    return ToolCall(
        str(call.get("id")),
        call["function"]["name"],
        arguments if isinstance(arguments, str) else json.dumps(arguments),
    )


def _text(choice: Mapping[str, Any]) -> str:
    content = choice["message"].get("content")
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    # No text is the model's own doing when it refused, called a tool or ran out of tokens while thinking.
    explained = choice.get("finish_reason") in ("length", "content_filter", "tool_calls")
    if content is None and (explained or choice["message"].get("refusal")):
        return ""
    if not isinstance(content, str):
        raise TypeError("the message has no content")
    return encodable(content)


def _options(max_tokens: int, temperature: float, seed: int, refused: set[str]) -> dict[str, Any]:
    length = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
    options = {length: max_tokens, "temperature": temperature, **({"seed": seed % 2**31} if seed else {})}
    return {name: value for name, value in options.items() if name not in refused}


def _estimate(messages: Messages) -> int:
    parts = [
        part
        for each in messages
        for part in ([each["content"]] if isinstance(each["content"], str) else each["content"])
    ]
    return sum(len(part if isinstance(part, str) else part.get("text", "")) for part in parts) // CHARS_PER_TOKEN


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "0")
    seconds = 0.0
    try:
        seconds = float(value)
    except ValueError:
        with suppress(ValueError):
            seconds = parsedate_to_datetime(value).timestamp() - time()
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000  # OpenAI's own client prefers it
    return min(seconds, MAX_WAIT_SECONDS) if seconds > 0 else 0.0
