"""What recording costs, and what a SIGKILL loses: python eval/benchmarks/feedback_load.py

Two servers with the tiny guide, one of which records, are asked in turn for remembered answers, so that the guide's own
time hides nothing. Then 200 clients get guidance and send feedback until the one that records is killed.
"""

import asyncio
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median, quantiles

import httpx

from mempi.feedback.store import FeedbackStore
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat

CLIENTS = 200
REQUESTS = 2000
ACKNOWLEDGED = 2000  # before the kill
RNG = random.Random(0)
INPUTS = [{"task": f"task {n}", "observation": "x" * round(RNG.lognormvariate(7, 1))} for n in range(40)]


@contextmanager
def serving(guide: Path, *options: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    program = "from mempi_train.commands.cli import serve_main; serve_main()"
    command = [sys.executable, "-c", program, f"checkpoint={guide}", "port=0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line))), server
        finally:
            server.kill()


def milliseconds(plain: str, recording: str) -> dict[str, float]:
    times: dict[str, list[float]] = {plain: [], recording: []}
    with httpx.Client(timeout=60) as client:
        for number, address in itertools.product(range(-len(INPUTS), REQUESTS), times):
            started = time.perf_counter()
            client.post(f"{address}/v1/guidance", json={"inputs": [INPUTS[number % len(INPUTS)]]}).raise_for_status()
            times[address] += [1000 * (time.perf_counter() - started)] * (number >= 0)
    tails = {address: quantiles(own, n=100)[-1] for address, own in times.items()}
    return {
        "plain_ms": median(times[plain]),
        "added_ms": median(times[recording]) - median(times[plain]),
        "added_ms_at_99th_percentile": tails[recording] - tails[plain],
    }


async def acknowledged_until_killed(address: str, server: subprocess.Popen[str]) -> dict[str, float]:
    acknowledged: dict[str, float] = {}

    async def converse() -> None:
        async with httpx.AsyncClient(base_url=address, timeout=60, verify=False) as client:
            with suppress(httpx.TransportError):
                while True:
                    reply = await client.post("/v1/guidance", json={"inputs": [RNG.choice(INPUTS)]})
                    sent = {"id": reply.raise_for_status().json()["guidance"][0]["id"], "score": RNG.random()}
                    (await client.post("/v1/feedback", json=sent)).raise_for_status()
                    acknowledged[sent["id"]] = sent["score"]
                    if len(acknowledged) == ACKNOWLEDGED:
                        server.kill()

    await asyncio.gather(*(converse() for _ in range(CLIENTS)))
    return acknowledged


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        guide = Path(folder, "guide")
        store = Path(folder, "store")
        Guide.create("tiny", PromptFormat(max_prompt_tokens=64, max_hint_tokens=8), Lora()).save_pretrained(guide)
        recording = f"feedback.store={store}", "feedback.explore=0"
        with serving(guide) as (plain, _), serving(guide, *recording) as (address, server):
            found = milliseconds(plain, address)
            acknowledged = asyncio.run(acknowledged_until_killed(address, server))
        with closing(FeedbackStore(store)) as opened:
            kept = {each.id: each.score for each in opened.scored(10**9)}
    lost = sum(kept.get(name) != score for name, score in acknowledged.items())
    print(json.dumps({**found, "acknowledged": len(acknowledged), "lost": lost}))


if __name__ == "__main__":
    main()
