"""The socket that a server listens on."""

import socket

from mempi.errors import MempiError


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise MempiError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    # asyncio does not set this for such a socket, and a reply's body would wait 40 ms for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
