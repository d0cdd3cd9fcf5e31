"""Forwards to the user's own OpenAI-compatible endpoint, with the guide's hint in the first user message."""

import asyncio
import base64
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from mempi.errors import MempiError, first_line, require
from mempi.serving.adviser import Shown
from mempi.serving.desk import Desk
from mempi.utils.files import json_object
from mempi.utils.templates import check_template, fill

log = logging.getLogger(__name__)

SENT_ON = ("accept", "content-type", "openai-beta", "openai-organization", "openai-project")
SENT_BACK = ("content-type", "retry-after", "x-should-retry", "x-request-id", "x-ratelimit-", "openai-")
OWN_FIELD = "mempi"


class Proxy:
    """Passes requests on to `upstream`. With no `key` of its own it sends the client's, if `pass_key` allows."""

    def __init__(
        self,
        upstream: str,
        key: str,
        pass_key: bool,
        task_pattern: str,
        template: str,
        guide_timeout: float,
        upstream_timeout: float,
    ) -> None:
        require(
            re.fullmatch(r"https?://[^/@?\s]+(/[^?\s]*)?", upstream), "proxy.upstream must look like http://host/v1"
        )
        check_template("proxy.template", template, ["hint", "message"])
        try:
            self._pattern = re.compile(task_pattern)
        except re.error as error:
            raise MempiError(f"proxy.task_pattern is not a regular expression: {error}") from error
        require("task" in self._pattern.groupindex, "proxy.task_pattern needs a group (?P<task>…)")
        self._upstream = upstream.rstrip("/")
        self._key = key
        self._pass_key = pass_key
        self._template = template
        self._guide_timeout = guide_timeout
        self._client = httpx.AsyncClient(timeout=upstream_timeout, limits=httpx.Limits(max_connections=None))

    async def forward(self, request: Request, path: str, body: bytes, desk: Desk) -> Response:
        """Sends a request upstream, and streams the reply back.

        A chat completion first gets the guide's hint, and its reply's `x-mempi-hint` header says `given`, `abstained`
        or `failed`. If the guide fails, times out or is overloaded, the request goes on without a hint.
        """
        if not re.fullmatch(r"[\w:/.@-]+", path, re.ASCII) or ".." in path.split("/"):
            raise HTTPException(404, "there is no such route")
        verdict = {}
        if path.strip("/") == "chat/completions" and (chat := json_object(body)):
            verdict["x-mempi-hint"] = await self._add_hint(chat, desk)
            body = json.dumps(chat).encode()
        headers = {name: request.headers[name] for name in SENT_ON if name in request.headers}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        elif self._pass_key and "authorization" in request.headers:
            headers["authorization"] = request.headers["authorization"]
        url = f"{self._upstream}/{path}"
        query = request.url.query or None
        try:
            outgoing = self._client.build_request(request.method, url, params=query, headers=headers, content=body)
            reply = await self._client.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            raise HTTPException(502, f"the upstream endpoint did not answer: {type(error).__name__}") from error
        kept = {name: value for name, value in reply.headers.items() if name.lower().startswith(SENT_BACK)}
        return _Relayed(reply, kept | verdict)

    async def close(self) -> None:
        """Closes the connections to the upstream endpoint."""
        await self._client.aclose()

    async def _add_hint(self, chat: dict[str, Any], desk: Desk) -> str:
        stated = chat.pop(OWN_FIELD, None)
        try:
            message = next(each for each in chat["messages"] if each["role"] == "user")
            parts = message["content"] if isinstance(message["content"], list) else []
            holder, field = next(((p, "text") for p in parts if p["type"] == "text"), (message, "content"))
            shown = self._shown(stated, holder[field], parts)
            async with asyncio.timeout(self._guide_timeout):
                # Behind a queue that is this late, it would most likely wait out its time and get no hint either.
                guidance = await desk.serve(shown, max_delay=self._guide_timeout / 2)
            if guidance.text:
                holder[field] = fill(self._template, hint=guidance.text, message=holder[field])
        except Exception as error:
            cause = "the guide took over proxy.guide_timeout" if isinstance(error, TimeoutError) else first_line(error)
            log.warning("a request goes on without a hint: %s", cause)
            return "failed"
        return guidance.verdict

    def _shown(self, stated: Any, text: str, parts: list[Any]) -> Shown:
        match = None if stated else self._pattern.search(text)
        found: Any = stated or (match.groupdict() if match else None)
        require(found, "proxy.task_pattern finds no task in the first user message")
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        image = next((base64.b64decode(url.partition(",")[2]) for url in urls if url.startswith("data:")), None)
        return found["task"].strip(), (found.get("observation") or "").strip(), image


class _Relayed(StreamingResponse):
    """The upstream's reply as it arrives. Its connection is closed however the relay ends."""

    def __init__(self, reply: httpx.Response, headers: Mapping[str, str]) -> None:
        super().__init__(reply.aiter_bytes(), reply.status_code, headers)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        except httpx.HTTPError as error:  # the reply is left unfinished, so that the client cannot take it for whole
            log.warning("the upstream endpoint broke off its reply: %s", type(error).__name__)
        finally:
            await asyncio.shield(self._reply.aclose())
