"""A chat endpoint on loopback whose faults are scripted. It also answers GET, as a one-page site."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


def said(content, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}), {}


def called(name, arguments):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    choice = {"message": {"role": "assistant", "content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}
    return 200, json.dumps({"choices": [choice]}), {}


def refused(status, message="", **headers):
    return status, json.dumps({"error": {"message": message}}), {k.replace("_", "-"): v for k, v in headers.items()}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
        self.server.requests.append(body)
        self.server.keys.append(self.headers["Authorization"])
        self.server.heads.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        self._send(*(self.server.script.pop(0) if self.server.script else self.server.answer(body)))

    def do_GET(self):
        self._send(self.server.site_status, "<title>Site</title><h1>Welcome</h1>", {"Content-Type": "text/html"})

    def _send(self, status, text, headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class FakeEndpoint(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.keys, self.site_status = [], [], [], 200
        self.heads = []  # each POST's path and headers
        self.answer = lambda _: said("Action: look")
        self.site = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.site}/v1"
        self.options = ["agent=openai", "agent.model=m", f"agent.base_url={self.url}", "agent.backoff_seconds=0"]
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
