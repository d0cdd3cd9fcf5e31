"""A workload as uneven as a real one: replies and episodes whose lengths are both lognormal."""

import asyncio
import json
import math
import random
import time
from multiprocessing.connection import Connection

from mempi_envs.base import Scene, SplitSuite, TextEnv

MAX_TURNS = 30
SIGMA = 0.8
REPLY = json.dumps({"choices": [{"message": {"content": "Action: wait"}, "finish_reason": "stop"}]}).encode()
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(REPLY)


class Uneven(SplitSuite):
    """Every play of a task takes another number of turns, and half of them are won."""

    name = "uneven"
    deterministic = False

    def __init__(self, test_tasks: int = 1) -> None:
        sizes = {"train": 200, "validation": 16, "test": test_tasks}
        super().__init__({split: [f"{split} {number}" for number in range(size)] for split, size in sizes.items()})
        self.rng = random.Random(0)

    def make_env(self) -> "_UnevenEnv":
        return _UnevenEnv(self)


class _UnevenEnv(TextEnv):
    def __init__(self, suite: Uneven) -> None:
        self._rng = suite.rng
        super().__init__(suite.task_ids("all"), MAX_TURNS)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._turns_left = max(round(self._rng.lognormvariate(1.6, SIGMA)), 1)
        return task_id, Scene("A room.")

    def perform(self, action: str) -> Scene:
        self._turns_left -= 1
        won = not self._turns_left and self._rng.random() < 0.5
        return Scene("A room.", reward=float(won), won=won, lost=not (self._turns_left or won), understood=True)


def serve(line: Connection, median_seconds: float) -> None:
    """A chat endpoint. It sends its port, and when it is sent anything, the start and end of each turn's request."""
    rng = random.Random(1)
    spans = []

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                if b"A room." in body:  # and not the check at a run's start
                    began = time.monotonic()
                    await asyncio.sleep(rng.lognormvariate(math.log(median_seconds), SIGMA))
                    spans.append((began, time.monotonic()))
                writer.write(HEAD + REPLY)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def main() -> None:
        server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
        line.send(server.sockets[0].getsockname()[1])
        await asyncio.to_thread(line.recv)
        line.send(spans)

    asyncio.run(main())
