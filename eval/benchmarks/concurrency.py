"""Rollouts against an endpoint that takes 200 ms, 32 at once beside one: python eval/benchmarks/concurrency.py"""

import json
import multiprocessing
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection

from workloads import settings

from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_configs.plugins import build
from mempi_envs.text.errands import Errands

LATENCY = 0.2
AT_ONCE = 32
ROUNDS = 6
REPLY = json.dumps({"choices": [{"message": {"content": "Action: wait"}, "finish_reason": "stop"}]}).encode()


class Slow(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(LATENCY)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(REPLY)

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 2 * AT_ONCE


def serve(line: Connection) -> None:
    server = Server(("127.0.0.1", 0), Slow)
    line.send(server.server_port)
    server.serve_forever()


def episodes_a_second(port: int, at_once: int) -> float:
    address = f"agent.base_url=http://127.0.0.1:{port}/v1"
    suite = Errands()
    agent = build("agent", settings("agent=openai", "agent.model=m", address, f"agent.concurrency={at_once}").agent)
    requests = list(map(Request, suite.task_ids("all")[: at_once * ROUNDS]))
    with closing(gym_scheduler(suite, agent, batch_size=at_once)) as scheduler:
        scheduler.play(requests[:1])
        started = time.perf_counter()
        episodes = scheduler.play(requests)
        seconds = time.perf_counter() - started
    assert {(episode.outcome, len(episode.steps)) for episode in episodes} == {("failure", 4)}
    return len(episodes) / seconds


def main() -> None:
    line, its_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(its_end,), daemon=True).start()
    port = line.recv()
    rates = {count: episodes_a_second(port, count) for count in (1, AT_ONCE)}
    print(json.dumps({"ratio": rates[AT_ONCE] / rates[1], "episodes_a_second": rates}))


if __name__ == "__main__":
    main()
