"""Forwards to the user's own endpoint, with the guide's hint in chat completions, Responses and Anthropic Messages."""

import asyncio
import json
import logging
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from mempi.serving.apis import APIS, Api
from mempi.serving.desk import Desk
from mempi.serving.exchange import Exchange
from mempi.serving.hinting import NO_TASK, OWN_FIELD, SKIPPED, HintAdder, Hinted
from mempi.serving.metrics import ServerMetrics
from mempi.serving.proxy_headers import KEY_HEADERS, is_sent_back, upstream_headers
from mempi.serving.stored_turns import earlier_turns, followed
from mempi.utils.base_url import read_base_url
from mempi.utils.files import json_object

log = logging.getLogger(__name__)

MAX_NOTICES = 100


class Proxy:
    """Passes requests on to `upstream`. With no `key` of its own it sends the client's, if `pass_key` allows."""

    def __init__(
        self,
        upstream: str,
        key: str,
        pass_key: bool,
        task_pattern: str | None,
        template: str,
        guide_timeout: float,
        upstream_timeout: float,
    ) -> None:
        self._adder = HintAdder(task_pattern, template, guide_timeout)
        self._upstream = read_base_url(upstream, "proxy.upstream")
        self._key = key
        self._pass_key = pass_key
        self._noticed: set[str] = set()
        self._client = httpx.AsyncClient(timeout=upstream_timeout, limits=httpx.Limits(max_connections=None))

    async def forward(self, request: Request, path: str, body: bytes, desk: Desk) -> Response:
        """Sends a request upstream, and streams the reply back.

        A request to one of `APIS` first gets the guide's hint, and the reply's `x-mempi-hint` header says what came of
        that. If the guide fails, times out or is overloaded, the request goes on without a hint.
        """
        if not re.fullmatch(r"[\w:/.@-]+", path, re.ASCII) or ".." in path.split("/"):
            raise HTTPException(404, "there is no such route")
        route = path.strip("/")
        api = APIS.get(route) if request.method == "POST" else None
        fields = json_object(body) if api else None
        if not (api and fields):
            unnumbered = re.sub(r"[^/]*\d[^/]*", "…", route)[:100]
            cause = "its body is no JSON object" if api else f"only POST to {', '.join(APIS)} gets one"
            self._notice(f"{request.method} /v1/{unnumbered} is forwarded without a hint: {cause}")
            reply = await self._send(request, path, body, desk.metrics)
            return _Relayed(reply, {}, desk.metrics)
        hinted = await self._add_hint(route, api, fields, request.headers, desk)
        desk.metrics.count_proxied(hinted.verdict)
        fields.pop(OWN_FIELD, None)
        exchange = Exchange(desk.conversations, api, fields, hinted)
        try:
            reply = await self._send(request, path, json.dumps(fields).encode(), desk.metrics)
        except (HTTPException, asyncio.CancelledError):
            await exchange.end()
            raise
        if reply.is_success:
            return _Relayed(reply, hinted.headers, desk.metrics, exchange)
        await exchange.end()
        return _Relayed(reply, hinted.headers, desk.metrics)

    async def close(self) -> None:
        """Closes the connections to the upstream endpoint."""
        await self._client.aclose()

    async def _add_hint(
        self, route: str, api: Api, fields: dict[str, Any], headers: Mapping[str, str], desk: Desk
    ) -> Hinted:
        if api.stores_turns and (upstream_id := followed(fields)):
            earlier = await earlier_turns(desk.conversations, upstream_id)
            if earlier and earlier.verdict != NO_TASK.verdict:
                return Hinted(earlier.verdict, earlier.guidance_id)
            if not earlier and fields.get("previous_response_id"):  # the task and any hint cannot be seen
                self._notice(f"POST /v1/{route} gets no hint after a response that this server has not seen")
                return SKIPPED
        api_key = " ".join(headers.get(name, "") for name in KEY_HEADERS)
        hinted = await self._adder.add(api, fields, headers.get("x-mempi-conversation"), api_key, desk)
        if hinted.verdict == SKIPPED.verdict:
            self._notice(
                f"POST /v1/{route} gets no hint in a conversation that was answered before this server saw it; "
                "if examples come before the task, set proxy.task_pattern"
            )
        if hinted == NO_TASK:
            self._notice(f"POST /v1/{route} gets no hint until a user message holds a task (see proxy.task_pattern)")
        return hinted

    async def _send(self, request: Request, path: str, body: bytes, metrics: ServerMetrics) -> httpx.Response:
        headers = upstream_headers(request.headers, self._key, self._pass_key)
        url = f"{self._upstream.root}/{path}"
        query = httpx.QueryParams(request.url.query).merge(self._upstream.query)
        try:
            outgoing = self._client.build_request(request.method, url, params=query, headers=headers, content=body)
            reply = await self._client.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            metrics.count_upstream_failure()
            raise HTTPException(502, f"the upstream endpoint did not answer: {type(error).__name__}") from error
        if reply.is_server_error:
            metrics.count_upstream_failure()
        return reply

    def _notice(self, message: str) -> None:
        """Logs a message the first time that it comes up."""
        if message not in self._noticed and len(self._noticed) < MAX_NOTICES:
            self._noticed.add(message)
            log.warning("%s", message)


class _Relayed(StreamingResponse):
    """The upstream's reply as it arrives. Its connection is closed however the relay ends."""

    def __init__(
        self, reply: httpx.Response, added: Mapping[str, str], metrics: ServerMetrics, exchange: Exchange | None = None
    ) -> None:
        kept = {name: value for name, value in reply.headers.items() if is_sent_back(name)}
        chunks: AsyncIterator[bytes] = reply.aiter_bytes()
        if exchange:
            chunks = exchange.watch(chunks, is_stream="event-stream" in reply.headers.get("content-type", ""))
        super().__init__(chunks, reply.status_code, {**kept, **added})
        self._reply = reply
        self._metrics = metrics
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        except httpx.HTTPError as error:  # the reply is left unfinished, so that the client cannot take it for whole
            self._metrics.count_upstream_failure()
            log.warning("the upstream endpoint broke off its reply: %s", type(error).__name__)
        finally:
            await asyncio.shield(self._close())

    async def _close(self) -> None:
        if self._exchange:
            await self._exchange.end()  # a client may keep the part of a reply that it got
        await self._reply.aclose()
