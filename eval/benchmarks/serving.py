"""How long a 32-token hint takes by each route: python eval/benchmarks/serving.py

The routes take turns, so that a busy machine slows them alike. Every task is new, so no cache answers.
For llama.cpp, give --llama-server, or --llama-python with an interpreter that has llama-cpp-python[server].
"""

import argparse
import asyncio
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from threading import Thread
from typing import Any

import httpx
import torch

from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi_configs.schema import ExportConfig
from mempi_envs.web.hosted import outage
from mempi_train.commands.export import export

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HINT_TOKENS = 32
CLIENTS = 32
# The untrained model answers this at length.
PROMPT = PromptFormat("{task}\n{observation}\nOnce upon a time, in a small village", max_hint_tokens=HINT_TOKENS)
OBSERVATIONS = {"short": "You are in the hall.", "long": "You see a table, a lamp and two doors to the north. " * 13}
PACKAGE_FOLDERS = ("", "train", "eval", "envs", "configs")

Inputs = Sequence[tuple[str, str]]
Route = Callable[[Inputs], Awaitable[list[str]]]  # asks for all the inputs at once, each as a client of its own


class Echo(BaseHTTPRequestHandler):
    """An upstream that replies with the request, at once."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class EchoServer(ThreadingHTTPServer):
    request_queue_size = 2 * CLIENTS


class Servers(ExitStack):
    """Starts servers on loopback, and stops them at the end."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, *command: str, **variables: str) -> str:
        """`{port}` in the command is filled in. Returns the server's address."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        words = [word.replace("{port}", port) for word in command]
        quiet = subprocess.DEVNULL
        process = self.enter_context(subprocess.Popen(words, env=os.environ | variables, stdout=quiet, stderr=quiet))
        self.callback(process.terminate)
        self._started[f"http://127.0.0.1:{port}"] = process
        return f"http://127.0.0.1:{port}"

    def wait(self) -> None:
        for url, process in self._started.items():
            while outage(f"{url}/health"):
                if process.poll() is not None:
                    raise SystemExit(f"this command failed; run it to see why: {process.args}")
                time.sleep(0.2)


def over_http(client: httpx.AsyncClient, url: str, request: Callable[..., Any], hint_in: Callable[[Any], str]) -> Route:
    async def ask(task: str, observation: str) -> str:
        reply = await client.post(url, json=request(task, observation))
        return hint_in(reply.raise_for_status().json())

    async def route(inputs: Inputs) -> list[str]:
        return await asyncio.gather(*(ask(*shown) for shown in inputs))

    return route


def serve_command(checkout: Path, guide: Path) -> list[str]:
    """`mempi-serve`, as that checkout defines it."""
    scripts = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts["mempi-serve"].split(":")
    program = f"from {module} import {function}; {function}()"
    return [sys.executable, "-P", "-c", program, f"checkpoint={guide}", "device=cpu", "port={port}"]


def guidance_route(client: httpx.AsyncClient, url: str) -> Route:
    def request(task: str, observation: str) -> Any:
        return {"inputs": [{"task": task, "observation": observation}]}

    return over_http(client, f"{url}/v1/guidance", request, lambda reply: reply["guidance"][0]["text"])


def proxy_route(client: httpx.AsyncClient, url: str) -> Route:
    def request(task: str, observation: str) -> Any:
        return {"messages": [{"role": "user", "content": "."}], "mempi": {"task": task, "observation": observation}}

    def hint_in(reply: Any) -> str:
        return str(reply["messages"][0]["content"]).removeprefix("Hint: ").removesuffix("\n\n.")

    return over_http(client, f"{url}/v1/chat/completions", request, hint_in)


def mcp_route(client: httpx.AsyncClient, url: str) -> Route:
    def request(task: str, observation: str) -> Any:
        call = {"name": "get_guidance", "arguments": {"task": task, "observation": observation}}
        return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}

    return over_http(client, f"{url}/mcp", request, lambda reply: reply["result"]["structuredContent"]["hint"])


def llama_route(client: httpx.AsyncClient, url: str) -> Route:
    def request(task: str, observation: str) -> Any:
        messages = [{"role": "system", "content": observation}, {"role": "user", "content": task}]
        return {"messages": messages, "temperature": 0, "max_tokens": HINT_TOKENS, "repeat_penalty": 1}

    def hint_in(reply: Any) -> str:
        return str(reply["choices"][0]["message"]["content"])

    return over_http(client, f"{url}/v1/chat/completions", request, hint_in)


def start_llama(servers: Servers, options: argparse.Namespace, model: Path) -> str:
    threads = str(torch.get_num_threads())
    shared = "--model", str(model), "--host", "127.0.0.1", "--port", "{port}"
    if options.llama_server:
        return servers.start(options.llama_server, *shared, "--threads", threads)
    threading = "--n_threads", threads, "--n_threads_batch", threads
    like_llama_server = "--logits_all", "false", "--flash_attn", "true", "--verbose", "false"
    return servers.start(options.llama_python, "-m", "llama_cpp.server", *shared, *threading, *like_llama_server)


async def measure(routes: dict[str, Route], guide: Guide, options: argparse.Namespace) -> dict[str, Any]:
    """For each case and route, the median seconds until every client has its hint."""
    numbers = count(1000)
    for route in routes.values():
        await route([(f"{next(numbers)}. Warm up.", "")])
    cases = [(length, clients) for clients in options.clients for length in options.prompts]
    figures = {}
    for length, clients in cases:
        seconds: dict[str, list[float]] = {name: [] for name in routes}
        for _ in range(options.rounds if clients == 1 else 1):
            for name, route in routes.items():
                inputs = [(f"{next(numbers)}. Tell a story.", OBSERVATIONS[length]) for _ in range(clients)]
                started = time.perf_counter()
                hints = await route(inputs)
                seconds[name].append(time.perf_counter() - started)
                tokens = statistics.fmean(len(guide.tokenizer(hint).input_ids) for hint in hints)
                assert tokens >= HINT_TOKENS - 2, f"{name} wrote hints of only {tokens:.0f} tokens"
        case = f"{len(guide.encode(*inputs[0]))} tokens, {clients} at once"
        figures[case] = {name: round(statistics.median(times), 3) for name, times in seconds.items()}
        print(case, figures[case], flush=True)
    return figures


async def run(options: argparse.Namespace, scratch: Path, servers: Servers) -> dict[str, Any]:
    folder = scratch / "guide"
    Guide.create(MODEL, PROMPT, Lora(), "cpu").save_pretrained(folder)
    upstream = servers.enter_context(EchoServer(("127.0.0.1", 0), Echo))
    Thread(target=upstream.serve_forever, daemon=True).start()
    servers.callback(upstream.shutdown)
    serve = serve_command(Path(__file__).parents[2], folder)
    proxying = f"proxy.upstream=http://127.0.0.1:{upstream.server_port}/v1", "proxy.guide_timeout=600"
    url = servers.start(*serve, *proxying, "mcp=true")
    guide = Guide.from_pretrained(folder, "cpu")

    async def in_process(inputs: Inputs) -> list[str]:
        return [guidance.text or "" for guidance in guide.advise_batch(inputs)]

    accept = {"accept": "application/json, text/event-stream"}
    async with httpx.AsyncClient(
        timeout=600, headers=accept, limits=httpx.Limits(max_keepalive_connections=0)
    ) as client:
        routes = {
            "advise": in_process,
            "http": guidance_route(client, url),
            "proxy": proxy_route(client, url),
            "mcp": mcp_route(client, url),
        }
        routes = {name: routes[name] for name in options.routes}
        figures = {}
        if options.earlier:
            earlier = serve_command(options.earlier, folder)
            path = os.pathsep.join(str(options.earlier.resolve() / name) for name in PACKAGE_FOLDERS)
            routes["earlier http"] = guidance_route(client, servers.start(*earlier, PYTHONPATH=path))
        if options.llama_server or options.llama_python:
            to_gguf = {"format": "gguf", "quantisation": options.quantisation, "min_agreement": 0.0}
            export(ExportConfig(str(folder), str(scratch / "gguf"), **to_gguf))
            figures["gguf_megabytes"] = round(sum(path.stat().st_size for path in (scratch / "gguf").iterdir()) / 1e6)
            routes["llama.cpp"] = llama_route(client, start_llama(servers, options, scratch / "gguf" / "guide.gguf"))
        servers.wait()
        return figures | {"seconds": await measure(routes, guide, options)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="llama.cpp's own server")
    parser.add_argument("--llama-python", help="an interpreter that has llama-cpp-python[server]")
    parser.add_argument("--quantisation", default="q8_0")
    parser.add_argument("--earlier", type=Path, help="a checkout of another release, whose mempi-serve is timed too")
    parser.add_argument("--routes", nargs="*", default=["advise", "http", "proxy", "mcp"])
    parser.add_argument("--prompts", nargs="+", default=list(OBSERVATIONS), choices=list(OBSERVATIONS))
    parser.add_argument("--clients", nargs="+", type=int, default=[1, CLIENTS])
    parser.add_argument("--rounds", type=int, default=3, help="with one client")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    load_before = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as scratch, Servers() as servers:
        figures = asyncio.run(run(options, Path(scratch), servers))
    load = [round(load_before, 1), round(os.getloadavg()[0], 1)]
    print(json.dumps({"threads": torch.get_num_threads(), "load_average": load, **figures}))


if __name__ == "__main__":
    main()
