"""The routes, and what every request must pass first: the key and the size limit."""

import asyncio
import base64
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from mempi.errors import MempiError, first_line, require
from mempi.feedback.records import FeedbackError
from mempi.guide.guide import Guide
from mempi.serving.adviser import MAX_WAITING, BusyError, Shown
from mempi.serving.cancellation import CancelWithClient
from mempi.serving.desk import Desk
from mempi.serving.proxy import Proxy
from mempi.utils.files import json_object
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

LOCAL_NAMES = ("127.0.0.1", "localhost", "::1")
RETRY_SECONDS = 1
TOLD = ("id", "text", "speak_probability", "verdict")
NO_PAGE = "there is no page; start mempi-serve with page=true"
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; "
    "connect-src 'self'; frame-ancestors 'none'"
}


def make_app(
    guide: Guide | Desk,
    key: str,
    max_bytes: int,
    max_batch: int,
    proxy: Proxy | None,
    max_waiting: int = MAX_WAITING,
    background: Callable[[], Coroutine[Any, Any, None]] | None = None,
    mcp: bool = False,
    page: bool = False,
) -> FastAPI:
    """The server: `/health`, `/metrics`, the routes of guidance and feedback, and `proxy` for the rest of `/v1`.

    `key` is the API key that clients must send to `/v1`; if it is empty, requests must be addressed to localhost and
    not come from a browser. `max_bytes` bounds a request's body, and `max_batch` its number of inputs.
    `max_waiting` bounds the inputs of all requests that are queued for the guide. `background` runs beside it.
    With `mcp`, the guide is also a tool at `/mcp`, behind the same key. With `page`, there is one at `/` to try it on.
    """

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        running = asyncio.create_task(background()) if background else None
        async with tools.running() if tools else nullcontext():
            yield
        if running:
            running.cancel()
        if proxy:
            await proxy.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(CancelWithClient)
    desk = guide if isinstance(guide, Desk) else Desk(guide, max_waiting)
    tools = None
    if mcp:
        from mempi.serving.mcp_tools import McpEndpoint  # needs an extra of its own

        tools = McpEndpoint(desk, max_bytes)

    async def admitted(request: Request, from_own_page: bool = False) -> bytes:
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        sent = bearer, request.headers.get("x-api-key", ""), request.headers.get("api-key", "")
        if key and not any(secrets.compare_digest(each.strip().encode(), key.encode()) for each in sent):
            raise HTTPException(401, "the API key is missing or wrong")
        # Any page in the user's browser can reach loopback.
        allowed = (None, f"http://{request.url.netloc}") if from_own_page else (None,)
        if not key and (request.headers.get("origin") not in allowed or request.url.hostname not in LOCAL_NAMES):
            raise HTTPException(403, "requests from a browser, or by another name than localhost, need an API key")
        body = bytearray()
        declared = request.headers.get("content-length", "")
        too_large = HTTPException(413, f"a request may have at most {max_bytes:,} bytes")
        if declared.isdecimal() and int(declared) > max_bytes:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
        return bytes(body)

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": {"message": error.detail, "type": "mempi"}}, error.status_code, error.headers)

    @app.exception_handler(MempiError)
    async def refuse_feedback(request: Request, error: MempiError) -> Response:
        if isinstance(error, FeedbackError):
            return await refuse(request, HTTPException(error.status, str(error)))
        log.warning("%s", error)
        return await refuse(request, HTTPException(503, "the feedback store failed; send this again later"))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        version = {"version": desk.version} if desk.version else {}
        return {"status": "ok", "proxy": proxy is not None, "waiting": desk.waiting, **version}

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        await admitted(request)
        body, content_type = desk.metrics.exposition(request.headers.get("accept", ""))
        return Response(body, headers={"content-type": content_type})

    @app.post("/v1/guidance")
    async def guidance(request: Request) -> dict[str, Any]:
        body = json_object(await admitted(request))
        with _as_http_errors():
            inputs = body.get("inputs") if body else None
            require(isinstance(inputs, list), 'send JSON like {"inputs": [{"task": "…", "observation": "…"}]}')
            require(len(inputs or ()) <= max_batch, f"a request may have at most {max_batch} inputs")
            given = await desk.serve_all([_shown(number, each) for number, each in enumerate(inputs or ())])
        return {"guidance": [{name: getattr(each, name) for name in TOLD} for each in given]}

    @app.get("/")
    async def show_page() -> Response:
        if not page:
            raise HTTPException(404, NO_PAGE)
        return HTMLResponse((files(__package__) / "page.html").read_text("utf-8"), headers=PAGE_HEADERS)

    @app.post("/preview")
    async def preview(request: Request) -> dict[str, Any]:
        body = json_object(await admitted(request, from_own_page=page))
        if not page:
            raise HTTPException(404, NO_PAGE)
        with _as_http_errors():
            given = await desk.preview(_shown(0, body))
        return {"text": given.text, "speak_probability": given.speak_probability, "threshold": desk.guide.threshold}

    @app.post("/v1/feedback")
    async def feedback(request: Request) -> dict[str, str]:
        body = json_object(await admitted(request)) or {}
        is_new = await desk.feedback(body.get("id"), body.get("score"))
        return {"status": "recorded" if is_new else "already recorded"}

    @app.delete("/v1/feedback/{guidance_id}")
    async def delete(request: Request, guidance_id: str) -> dict[str, str]:
        await admitted(request)
        await desk.delete(guidance_id)
        return {"status": "deleted"}

    @app.get("/v1/effect")
    async def effect(request: Request) -> dict[str, Any]:
        await admitted(request)
        return await desk.effect()

    @app.post("/mcp")
    async def call_tool(request: Request) -> Response:
        body = await admitted(request)
        if not tools:
            raise HTTPException(404, "MCP is off; start mempi-serve with mcp=true")
        return tools.answer(body)

    @app.api_route("/v1/{path:path}", methods=["GET", "POST"])
    async def forward(request: Request, path: str) -> Response:
        body = await admitted(request)
        if not proxy:
            raise HTTPException(404, "there is no proxy; start mempi-serve with proxy.upstream=<your endpoint>")
        return await proxy.forward(request, path, body, desk)

    return app


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except MempiError as error:
        raise HTTPException(400, encodable(str(error))) from error
    except BusyError as error:
        raise HTTPException(503, str(error), {"retry-after": str(RETRY_SECONDS)}) from error
    except Exception as error:
        log.warning("the guide failed: %s", first_line(error))
        raise HTTPException(500, "the guide failed") from error


def _shown(number: int, item: Any) -> Shown:
    fields = item if isinstance(item, dict) else {}
    task = fields.get("task")
    observation = fields.get("observation") or ""
    screenshot = fields.get("screenshot") or ""
    texts = all(isinstance(each, str) for each in (task, observation, screenshot))
    require(texts and task, f"inputs[{number}] needs a task; that, its observation and its screenshot must be text")
    try:
        image = base64.b64decode(screenshot.rpartition(",")[2], validate=True) if screenshot else None
    except ValueError as error:
        raise MempiError(f"the screenshot of inputs[{number}] is not base64") from error
    return encodable(str(task)), encodable(observation), image
