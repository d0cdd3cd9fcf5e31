"""Serve, take feedback and update, on errands: python eval/benchmarks/live_errands.py STAGE_ONE_GUIDE FOLDER

The quickstart's agent plays the training tasks through `mempi-serve`'s proxy, and reports each success or failure.
After each round comes `mempi-feedback action=update`. After three rounds, a share of the things and people move.
Each round's guide is scored on the validation tasks. The test tasks are played only at the start and end of each phase,
and neither kind ever reaches the server. FOLDER keeps the progress, so the same command goes on.

Two controls start from the Stage 1 guide again. One imitates the hints that succeeded in the first three rounds. The
other is an update from the first round with its scores shuffled, which the gate should reject.
"""

import argparse
import json
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI

from mempi.agents.local import LocalAgent
from mempi.feedback.options import UpdateConfig
from mempi.feedback.records import Record
from mempi.feedback.store import FeedbackStore
from mempi.feedback.update import update_guide
from mempi.feedback.versions import Versions
from mempi.finetuning.sft import fine_tune
from mempi.guide.guide import Guide
from mempi.rollout.gym.loop import gym_scheduler
from mempi.runtime.process import own_process
from mempi.serving.app import make_app
from mempi.serving.listener import listen
from mempi.serving.proxy import Proxy
from mempi.types import Entry, Request, Turn
from mempi.utils.files import read_json, write_json
from mempi_configs.schema import FeedbackConfig, ProxyConfig, RecordingConfig, ServeConfig
from mempi_envs.text.errands import Errands
from mempi_envs.text.errands_world import move
from mempi_train.commands.feedback import run_feedback
from mempi_train.commands.serve import open_desk

CLIENTS = 48
ROUNDS = 3


def changed_world(moved: float) -> Errands:
    """A task that stated a usual place now states the new one, and one that stated an unusual place is as it was."""
    world = Errands()
    rng = random.Random(0)
    usual = {leg.target: leg for each in world.errands.values() if each.kind == "experience" for leg in each.legs}
    new = {name: move(rng, usual[name]) for name in rng.sample(sorted(usual), round(moved * len(usual)))}
    for name, errand in world.errands.items():
        if errand.kind != "misleading":
            world.errands[name] = replace(errand, legs=tuple(new.get(leg.target, leg) for leg in errand.legs))
    return world


@contextmanager
def listening(app: FastAPI) -> Iterator[str]:
    with listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def model_endpoint(agent: LocalAgent) -> FastAPI:
    """The agent's model as a chat endpoint, which answers with the likeliest of the request's `choices`."""
    app = FastAPI()
    lock = threading.Lock()

    @app.post("/v1/chat/completions")
    def complete(chat: dict[str, Any]) -> dict[str, Any]:
        with lock:
            (scores,) = agent.language_model.score([chat["messages"]], [chat["choices"]])
        best = chat["choices"][scores.index(max(scores))]
        return {"choices": [{"message": {"role": "assistant", "content": best}}]}

    return app


class ProxiedAgent:
    """The agent of one conversation. It writes its prompt without a hint, and the proxy adds that."""

    def __init__(self, agent: LocalAgent, client: httpx.Client, name: str, lock: threading.Lock) -> None:
        self._agent = agent
        self._client = client
        self._name = name
        self._lock = lock
        self.guidance_id = ""

    def act(self, turns: Sequence[Turn]) -> list[str]:
        (turn,) = turns
        with self._lock:
            messages = self._agent.prompt(turn)
        stated = {"task": turn.task.goal, "observation": turn.start, "conversation": self._name}
        chat = {"model": "agent", "messages": messages, "choices": turn.observation.actions, "mempi": stated}
        reply = self._client.post("/v1/chat/completions", json=chat).raise_for_status()
        self.guidance_id = reply.headers["x-mempi-guidance-id"]
        return [reply.json()["choices"][0]["message"]["content"]]


def play_traffic(world: Errands, agent: LocalAgent, client: httpx.Client, count: int, seed: int) -> None:
    lock = threading.Lock()

    def converse(task: str, number: int) -> None:
        own = ProxiedAgent(agent, client, f"{time.time()}-{number}", lock)
        with closing(gym_scheduler(world, own)) as scheduler:
            (episode,) = scheduler.play([Request(task, None)])
        assert not episode.fault, episode.fault
        client.post("/v1/feedback", json={"id": own.guidance_id, "score": episode.success}).raise_for_status()

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(converse, random.Random(seed).choices(world.task_ids("train"), k=count), range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guide")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conversations", type=int, default=800, help="in each round")
    parser.add_argument("--explore", type=float, default=0.3)
    parser.add_argument("--moved", type=float, default=0.25)
    parser.add_argument("--rounds-after", type=int, default=ROUNDS, help="after the change")
    parser.add_argument("--agent-cache", help="as agent.cache")
    options = parser.parse_args()
    own_process()
    store = options.folder / "store"
    progress = options.folder / "progress.json"
    done = read_json(progress) if progress.exists() else {}
    agent = LocalAgent("google/flan-t5-base", cache=options.agent_cache)
    versions = Versions(store)
    worlds = {"before": Errands(), "after": changed_world(options.moved)}
    update = UpdateConfig(records=3 * options.conversations, half_life=options.conversations / 2)

    def once(name: str, work: Any, *arguments: Any) -> None:
        if name not in done:
            done[name] = work(*arguments)
            write_json(progress, done)
            print(name, done[name], flush=True)

    def played(guide: Guide, phase: str, split: str) -> dict[str, Any]:
        with closing(gym_scheduler(worlds[phase], agent)) as scheduler:
            contexts = scheduler.contexts(worlds[phase].task_ids(split))
            given = guide.advise_batch([each.shown for each in contexts])
            episodes = scheduler.play([Request(c.task.id, g.text) for c, g in zip(contexts, given, strict=True)])
        won = "".join(str(int(each.success)) for each in episodes)
        speak_rate = fmean(bool(each.text) for each in given)
        return {"success": won.count("1") / len(won), "speak_rate": speak_rate, "won": won}

    @cache
    def scored(version: str, phase: str, split: str) -> dict[str, Any]:
        return {"version": version, **played(Guide.from_pretrained(versions.folder(version)), phase, split)}

    def first_records(rounds: int) -> list[Record]:
        with closing(FeedbackStore(store)) as opened:
            return opened.scored(10**9)[: rounds * options.conversations]

    def imitation() -> dict[str, Any]:
        worked = [Entry(r.task, r.observation, r.hint) for r in first_records(ROUNDS) if r.hint and r.score]
        guide = Guide.from_pretrained(options.guide)
        fine_tune(guide, worked, **update.schedule)
        return played(guide, "before", "test")

    def shuffled_update() -> dict[str, Any]:
        records = first_records(1)
        scores = random.Random(0).sample([each.score for each in records], len(records))
        shuffled = [replace(each, score=score) for each, score in zip(records, scores, strict=True)]
        return asdict(update_guide(Guide.from_pretrained(options.guide), shuffled, update))

    recording = RecordingConfig(str(store), explore=options.explore)
    with (
        listening(model_endpoint(agent)) as upstream,
        open_desk(ServeConfig(options.guide, feedback=recording)) as (desk, background),
    ):
        proxy = Proxy(f"{upstream}/v1", "", True, ProxyConfig.task_pattern, "Hint: {hint}\n{message}", 600, 600)
        app = make_app(desk, "", 2**20, 1, proxy, background=background)
        with listening(app) as address, httpx.Client(base_url=address, timeout=900) as client:
            for phase, rounds in (("before", ROUNDS), ("after", options.rounds_after)):
                once(f"{phase} 0 validation", scored, versions.current, phase, "validation")
                once(f"{phase} 0 test", scored, versions.current, phase, "test")
                for number in range(1, rounds + 1):
                    while client.get("/health").json()["version"] != versions.current:
                        time.sleep(1)
                    name = f"{phase} {number}"
                    once(
                        f"{name} traffic", play_traffic, worlds[phase], agent, client, options.conversations, len(done)
                    )
                    once(f"{name} update", run_feedback, FeedbackConfig(str(store), "update", update=update))
                    once(f"{name} validation", scored, versions.current, phase, "validation")
                once(f"{phase} {rounds} test", scored, versions.current, phase, "test")
            once("effect", lambda: client.get("/v1/effect").json())
    once("shuffled", shuffled_update)
    once("imitation", imitation)
    print(json.dumps(done))


if __name__ == "__main__":
    main()
