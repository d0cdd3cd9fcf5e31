"""The guide as MCP tools, for agents whose base URL cannot change."""

import logging
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Annotated

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mempi import __version__
from mempi.errors import MempiError, first_line, require
from mempi.serving.adviser import BusyError
from mempi.serving.desk import Desk
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

INSTRUCTIONS = "Before you start on a task, call get_guidance once with the user's request, and heed any hint."


class Advice(BaseModel):
    """A hint for the task, or none."""

    id: str = Field(description="names this guidance in give_feedback")
    hint: str | None = Field(description="null if there is no advice; then go on as you would")


class McpEndpoint:
    """MCP over streamable HTTP. It keeps no sessions, so a client can go on after the server restarts."""

    def __init__(self, desk: Desk, max_bytes: int) -> None:
        server = _tools(desk)
        server.streamable_http_app(
            stateless_http=True,
            json_response=True,
            json_cancel_on_disconnect=True,
            max_request_body_size=max_bytes,
            # The app checks the key, or else the host and the origin, as it does for every route.
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        )
        self._manager = server.session_manager

    def running(self) -> AbstractAsyncContextManager[None]:
        """Requests can be answered within this context."""
        return self._manager.run()

    def answer(self, body: bytes) -> Response:
        """The reply to a request that has been admitted, and whose body has been read."""
        return _Delegated(self._manager.handle_request, body)


def _tools(desk: Desk) -> MCPServer:
    # An agent reads these docstrings and descriptions.
    server = MCPServer("mempi", instructions=INSTRUCTIONS, version=__version__, log_level=None, subscriptions=False)

    @server.tool()
    async def get_guidance(
        task: Annotated[str, Field(description="the user's request, word for word")],
        observation: Annotated[str, Field(description="what the environment shows at the start, if anything")] = "",
        conversation: Annotated[str, Field(description="its id, if you have one; it then keeps its hint")] = "",
    ) -> Advice:
        """Gives a short hint that was learned from earlier tasks. Call it once, before you start on a task."""
        with _as_tool_errors():
            require(task.strip(), "the task is empty; give the user's request")
            shown = encodable(task), encodable(observation), None
            served = await desk.serve(shown, encodable(conversation) or None)
        return Advice(id=served.id, hint=served.text)

    @server.tool()
    async def give_feedback(
        id: Annotated[str, Field(description="from get_guidance")],
        score: Annotated[float, Field(description="1 for a success and 0 for a failure, or a grade between")],
    ) -> str:
        """Reports how a task went, whether or not it got a hint. Call it once, when the outcome is known."""
        with _as_tool_errors():
            await desk.feedback(id, score)
        return "The score is recorded."

    return server


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    """The SDK shows an agent only a `ToolError`'s message, and logs a traceback for any other."""
    try:
        yield
    except (MempiError, BusyError) as error:
        raise ToolError(encodable(str(error))) from error
    except Exception as error:
        log.warning("an MCP call failed: %s", first_line(error))
        raise ToolError("the server failed; go on without it") from error


class _Delegated(Response):
    """Lets an ASGI app reply, and gives it the body again."""

    def __init__(self, app: ASGIApp, body: bytes) -> None:
        super().__init__()
        self._app = app
        self._unread: list[Message] = [{"type": "http.request", "body": body}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return self._unread.pop() if self._unread else await receive()

        await self._app(scope, replay, send)
