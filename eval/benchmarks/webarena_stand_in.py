"""A stand-in for one deployment of WebArena, on loopback. As a program, it is the command that resets one.

Each site is a page of notes. A visit to `/write/<word>` adds one, which every later visitor sees until a reset.
"""

import os
import sys
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.request import Request, urlopen


class Site(ThreadingHTTPServer):
    """`link` is an address to which its page links, if any."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Pages)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.notes = ["from-an-earlier-run"]
        self.resets = 0
        self.link = ""
        Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Pages(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        site = self.server
        if self.path.startswith("/write/"):
            site.notes.append(self.path.removeprefix("/write/"))
        link = f'<a href="{site.link}">Onward</a>' if site.link else ""
        self._reply(f"<h1>Notes</h1>{link}" + "".join(f"<p>note:{note}</p>" for note in site.notes))

    def do_DELETE(self) -> None:
        self.server.notes.clear()
        self.server.resets += 1
        self._reply("")

    def log_message(self, *_: object) -> None:
        pass

    def _reply(self, page: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(page.encode())


def reset(seconds: float, skipped: Sequence[str]) -> None:
    """Takes that long, then empties the sites that mempi names, but for the `skipped`."""
    time.sleep(seconds)
    for site in set(os.environ["MEMPI_SITES"].split()) - set(skipped):
        urlopen(Request(os.environ[f"WA_{site.upper()}"], method="DELETE")).close()


if __name__ == "__main__":
    reset(float(sys.argv[1]), sys.argv[2:])
