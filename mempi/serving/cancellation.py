"""Ends the work on a request when its client leaves, or when the server stops."""

import asyncio

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CancelWithClient:
    """ASGI middleware. Without it a handler runs to its end, whether or not anyone is left to read the reply."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        body: asyncio.Queue[Message] = asyncio.Queue(1)
        replying = False

        async def reply(message: Message) -> None:
            nonlocal replying
            replying = True
            await send(message)

        async def handle() -> None:
            await self._app(scope, body.get, reply)

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await body.put(message)
            handler.cancel()

        handler = asyncio.create_task(handle())
        listener = asyncio.create_task(listen())
        try:
            await handler
        except asyncio.CancelledError:  # by the listener, or by uvicorn once the time for shutting down is over
            if not (listener.done() or replying):
                stopping = JSONResponse({"error": {"message": "the server is stopping", "type": "mempi"}}, 503)
                await stopping(scope, receive, send)
        finally:
            listener.cancel()
