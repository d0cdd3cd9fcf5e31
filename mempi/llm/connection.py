"""One request to a chat endpoint, sent until it is answered or fails for good."""

import json
import logging
import os
import random
import re
import ssl
from collections import deque
from collections.abc import Callable, Mapping, Set
from functools import cache
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from mempi.errors import MempiError, SpendingCapError, require_extra
from mempi.llm.completions import Completion, estimate_tokens, read_completion
from mempi.llm.questions import Question, rejected_form, rejected_option, request_for
from mempi.llm.rate_limiter import RateLimiter
from mempi.llm.refusals import MAX_WAIT_SECONDS, Refusal, diagnose, retry_after
from mempi.llm.slots import Slots
from mempi.utils.base_url import BaseUrl

log = logging.getLogger(__name__)

MIN_SECRET_CHARS = 7  # a shorter key is a placeholder, such as x or EMPTY, and hiding it would garble messages


class EndpointError(Exception):
    """A request failed for good; the episode behind it is a fault."""

    fault_kind = "outage"


class PromptRefusedError(EndpointError):
    """The server is well, and will not take this prompt."""


class PromptTooLongError(PromptRefusedError):
    """The prompt is over the context window or another size limit, so a shorter one may succeed."""

    cost = 0.0  # of a reply that had to be thrown away


class _RefusedError(Exception):
    """The server answered with an error."""

    def __init__(self, status: int, said: str, headers: Mapping[str, str]) -> None:
        self.status = status
        self.said = said
        self.headers = headers


class Connection:
    """Sends questions to one model, within the rate limits, and without the options that its server rejects."""

    def __init__(
        self,
        model: str,
        address: BaseUrl,
        api_key_env: str,
        timeout: float,
        extra: Mapping[str, Any],
        pace: RateLimiter,
        concurrency: int,
    ) -> None:
        require_extra("openai", "openai")
        self._model = model
        self._host = urlsplit(address.root).netloc
        self._key_name = api_key_env
        self._key = os.environ.get(api_key_env, "").strip()
        self._client_options: dict[str, Any] = {
            "base_url": address.root,
            "default_query": address.query,
            "api_key": self._key or "none",
            "timeout": timeout,
        }
        if "api-version" in address.query:  # Azure's versioned routes take a key in a header of their own
            self._client_options["default_headers"] = {"api-key": self._key or "none"}
        # A client for each request under way: a shared one looks at all its connections under one lock, at every use.
        self._idle_clients = deque([self._new_client()])
        self._extra = extra
        self._pace = pace
        self._slots = Slots(concurrency)
        self._rejected: set[str] = set()  # the parts of a request that this server does not take
        self._has_answered = False

    def send(
        self,
        question: Question,
        retries: int,
        backoff: float,
        stop: Event,
        permit: Callable[[], None] = lambda: None,
        on_timeout: Callable[[Question], None] = lambda _: None,
    ) -> Completion:
        """Retries with exponential backoff until `stop` is set.

        `permit` is called before each try, and may raise. `on_timeout` hears of each try that was sent and given up.
        """
        import openai

        failures = 0
        suspects = set[str]()
        while True:
            rejected = self._rejected | suspects
            try:
                with self._slots.taken() as allowed_at_once:
                    self._pace.wait_turn(estimate_tokens(question.messages) + question.limit, stop)
                    permit()
                    if stop.is_set():
                        raise EndpointError("stopped")
                    completion = read_completion(self._post(question, rejected), question.messages)
                self._note_success(suspects)
                return completion
            except _RefusedError as error:
                cause = f"HTTP {error.status} from {self._host}: {self._scrub(error.said)}"
                sent = json.dumps(question.messages, default=str)
                refusal = diagnose(error.status, error.said, sent, error.headers, self._has_answered)
                if suspect := _suspect(refusal, error.said, question, rejected):
                    suspects.add(suspect)
                    continue
                self._raise_if_lasting(refusal, cause)
                self._pace.pause(retry_after(error.headers))
                if refusal == Refusal.CROWDED and allowed_at_once > 1:
                    if self._slots.narrow(allowed_at_once):
                        log.warning(
                            "%s has no room for %d requests at once; sending fewer", self._host, allowed_at_once
                        )
                    continue
            except (openai.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
                cause = f"no usable reply from {self._host}: {type(error).__name__}: {self._scrub(str(error))}"
                if isinstance(error, openai.APITimeoutError) and not _never_connected(error):
                    on_timeout(question)
            if (failures := failures + 1) > retries:
                raise EndpointError(cause)
            if failures > 2:
                log.warning("trying again after %s", cause)
            stop.wait(min(backoff * 2 ** (failures - 1), MAX_WAIT_SECONDS) * random.uniform(0.75, 1.25))

    def _note_success(self, suspects: Set[str]) -> None:
        # An error may name an option only because it echoes the request; this success is the proof.
        for name in suspects - self._rejected:
            log.warning("%s rejects %s; requests are changed to suit it", self._host, name)
        self._rejected |= suspects
        self._has_answered = True
        self._slots.count_reply()

    def _new_client(self) -> Any:
        import openai

        http_client = openai.DefaultHttpxClient(verify=_certificates())
        return openai.OpenAI(**self._client_options, max_retries=0, http_client=http_client)

    def _post(self, question: Question, rejected: Set[str]) -> Any:
        import openai

        request = request_for(question, self._extra, rejected)
        try:
            client = self._idle_clients.pop()
        except IndexError:
            client = self._new_client()
        try:
            response = client.chat.completions.with_raw_response.create(model=self._model, **request)
        except openai.APIStatusError as error:
            # OpenAI may answer 400, and not with an empty message, when a model thinks until its limit.
            if "max_tokens or model output limit was reached" not in error.response.text:
                raise _RefusedError(error.status_code, error.response.text, error.response.headers) from None
            choice = {"message": {"content": ""}, "finish_reason": "length"}
            return {"choices": [choice], "usage": {"completion_tokens": question.limit}}
        finally:
            self._idle_clients.append(client)
        body = json.loads(response.content)
        # A gateway that has already sent its 200 puts the error into the body, and may give the real status there.
        if failure := (body.get("choices") or [body])[0].get("error"):
            code = failure.get("code") if isinstance(failure, dict) else None
            status = int(str(code)) if re.fullmatch(r"[45]\d\d", str(code)) else 200
            raise _RefusedError(status, json.dumps(failure), response.headers)
        return body

    def _raise_if_lasting(self, refusal: Refusal, cause: str) -> None:
        """Raises where another try cannot help."""
        match refusal:
            case Refusal.NO_CREDIT:
                raise SpendingCapError(f"the account has run out of credit. Finished work is saved. {cause}")
            case Refusal.BAD_KEY:
                raise MempiError(f"{cause}; check the key in ${self._key_name}")
            case Refusal.NOT_FOUND:
                raise MempiError(f"{cause}; check base_url and model")
            case Refusal.TOO_LONG:
                raise PromptTooLongError(cause)
            case Refusal.FLAGGED | Refusal.BAD_REQUEST:
                raise PromptRefusedError(cause)

    def _scrub(self, text: str) -> str:
        if len(self._key) >= MIN_SECRET_CHARS:
            text = text.replace(self._key, "[key]")
        return " ".join(text.split())[:300]


@cache
def _certificates() -> ssl.SSLContext:
    """Certifi's and the system's, read once: each client would take a tenth of a second over them."""
    import httpx

    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context


def _suspect(refusal: Refusal, error_text: str, question: Question, rejected: Set[str]) -> str | None:
    """A part of the request to try without."""
    if refusal == Refusal.BAD_REQUEST:
        return rejected_form(error_text, question, rejected) or rejected_option(error_text, question, rejected)
    if refusal == Refusal.PASSING:  # a chat template that raises may give a 500
        return rejected_form(error_text, question, rejected)
    return None


def _never_connected(timeout: Exception) -> bool:
    """By the class's name, as the OpenAI client's releases differ in their HTTP library."""
    return type(timeout.__cause__).__name__ in ("ConnectTimeout", "PoolTimeout")
