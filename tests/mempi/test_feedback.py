"""Recording guidance, taking feedback, and measuring the effect."""

import asyncio
import random
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Thread

import pytest
from conftest import need_module, variant
from helpers import config, shake, tiny_guide

from mempi import MempiError
from mempi.feedback.effect import effect
from mempi.feedback.records import Record
from mempi.feedback.store import FeedbackStore
from mempi.feedback.versions import Versions
from mempi.finetuning.sft import fine_tune
from mempi.serving.desk import Desk
from mempi.serving.exploration import Arms
from mempi.serving.recorder import Recorder
from mempi.types import Entry
from mempi_train.commands.feedback import run_feedback
from mempi_train.commands.serve import open_desk

SHOWN = ("a task", "", None)
RECORD = Record("a", 0.0, "key", "v", "my secret task", "seen", b"png", "usual", "a hint", 0.9, 0.8, 0.9, 0.1)


@contextmanager
def desk_of(guide, arms):
    with closing(Recorder(FeedbackStore(Path("store"), create=True), arms, 3600)) as recorder:
        desk = Desk(guide, 10**6, recorder, "v")
        desk._rng.seed(0)
        yield desk


@contextmanager
def served(*options):
    need_module("fastapi")
    from fastapi.testclient import TestClient

    from mempi.serving.app import make_app

    if not Path("guide").exists():
        tiny_guide().save_pretrained("guide")
    with open_desk(config("checkpoint=guide", *options, name="serve")) as (desk, background):
        app = make_app(desk, "key", 2**20, 256, None, background=background)
        with TestClient(app, headers={"authorization": "Bearer key"}) as client:
            yield client


def ask(client, task="a task"):
    return client.post("/v1/guidance", json={"inputs": [{"task": task}]}).raise_for_status().json()["guidance"][0]


def test_every_kind_of_feedback_has_its_answer(monkeypatch):
    with served("feedback.store=store") as client:
        first, late, deleted = (ask(client, task)["id"] for task in ("first", "late", "my secret task"))

        def answer(guidance_id, score, **headers):
            reply = client.post("/v1/feedback", json={"id": guidance_id, "score": score}, headers=headers)
            return reply.json().get("status", reply.status_code)

        assert answer(first, 1, authorization="Bearer wrong") == 401
        assert [answer(first, score) for score in (True, 1.0, 0)] == ["recorded", "already recorded", 409]
        assert [answer(*sent) for sent in (("unknown", 1), (late, "1"), (7, 1), (late, 10**400))] == [404] + 3 * [400]
        assert client.post("/v1/feedback", content=f'{{"id": "{late}", "score": NaN}}').status_code == 400
        assert client.get("/v1/effect", headers={"authorization": ""}).status_code == 401
        assert client.delete(f"/v1/feedback/{deleted}", headers={"authorization": ""}).status_code == 401
        assert [client.delete(f"/v1/feedback/{deleted}").status_code for _ in range(2)] == [200, 404]
        assert not any(b"secret" in path.read_bytes() for path in Path("store").glob("feedback.db*"))
        now = time.time()
        monkeypatch.setattr(time, "time", lambda: now + 169 * 3600)
        assert (answer(late, 1), answer(first, 1)) == (410, "already recorded")
        (period,) = client.get("/v1/effect").json()["periods"]
        assert period["effect"] is None and sum(arm["scored"] for arm in period["arms"].values()) == 1


def test_nothing_is_recorded_or_held_out_unless_asked_for():
    with served() as client:
        given = [ask(client) for _ in range(40)]
        reply = client.post("/v1/feedback", json={"id": given[0]["id"], "score": 1})
    assert len({each["id"] for each in given}) == 40 and len({each["text"] for each in given}) == 1
    assert reply.status_code == 404 and "feedback.store=" in reply.text
    assert [path.name for path in Path().iterdir()] == ["guide"]


@pytest.mark.parametrize("threshold", [0.0, 1.0], ids=["speaking", "silent"])
def test_a_recorded_probability_is_how_often_that_answer_is_given(threshold):
    guide = tiny_guide(max_hint_tokens=1)
    guide.threshold = threshold
    fine_tune(
        guide, [Entry(*SHOWN[:2], hint) for hint in "xxxxyyz"], epochs=25, learning_rate=1e-2, batch_size=1, seed=0
    )
    with desk_of(guide, Arms(holdout=0.2, explore=0.5)) as desk:
        asyncio.run(desk.serve_all([SHOWN] * 1500))
        records = desk.recorder.store._newest("1", 1500)
    counts = Counter(each.hint for each in records)
    common = [each for each in records if each.hint in ("x", "y", "z") or each.arm != "exploring"]
    assert {each.hint for each in common} == {None, "x", "y", "z"}
    assert all(each.probability == pytest.approx(counts[each.hint] / 1500, abs=0.04) for each in common)
    assert records[0].hint_probability == pytest.approx(1 - counts[None] / 1500, abs=0.04)


def test_a_conversation_keeps_its_guidance_through_a_restart_and_a_new_guide():
    async def first_server(desk):
        turns = await asyncio.gather(*(desk.serve(SHOWN, "key") for _ in range(5)))
        assert len({each.id for each in turns}) == 1 == len(desk.recorder.store.outcomes())
        await desk.feedback(turns[0].id, 1)
        assert (await desk.serve(SHOWN, "key")).id == turns[0].id
        return turns[0]

    with desk_of(tiny_guide(), Arms(explore=1)) as desk:
        given = asyncio.run(first_server(desk))
    with desk_of(shake(tiny_guide()), Arms()) as desk:
        assert asyncio.run(desk.serve(SHOWN, "key")) == given


def test_a_failing_store_stops_no_guidance_and_acknowledges_nothing():
    with desk_of(tiny_guide(), Arms()) as desk:
        given = asyncio.run(desk.serve(SHOWN))
        desk.recorder.store._db.execute("PRAGMA query_only = ON")
        assert asyncio.run(desk.serve(SHOWN, "key")).text == given.text
        with pytest.raises(MempiError, match="cannot use the feedback store"):
            asyncio.run(desk.feedback(given.id, 1))


def test_the_oldest_records_make_room():
    with closing(FeedbackStore(Path("store"), create=True, max_bytes=2**20)) as store:
        for number in range(300):
            store.add([replace(RECORD, id=str(number), observation="x" * 10_000, score=1.0)])
        kept = [int(each.id) for each in store.scored(1000)]
    assert kept == list(range(kept[0], 300)) and 70 < len(kept) < 105
    assert Path("store/feedback.db").stat().st_size < 1.05 * 2**20


def test_a_store_of_format_1_opens_and_other_files_are_refused():
    shutil.copytree(Path(__file__).parents[1] / "stored" / "feedback-1", "store")
    with closing(FeedbackStore(Path("store"))) as store:
        assert store.scored(9) == [replace(RECORD, score=1.0)] and Versions(store.folder).current == "v"
    with closing(sqlite3.connect("store/feedback.db")) as newer:
        newer.execute("PRAGMA user_version = 3")
    with pytest.raises(MempiError, match="format 3"):
        FeedbackStore(Path("store"))
    Path("store/feedback.db").write_text("not a database" * 100)
    with pytest.raises(MempiError, match="cannot use the feedback store"):
        FeedbackStore(Path("store"))
    with pytest.raises(MempiError, match="is not a feedback store"):
        FeedbackStore(Path("elsewhere"))


def test_a_server_takes_a_new_version_and_goes_back_without_dropping_a_request(monkeypatch, capsys):
    monkeypatch.setattr("mempi.serving.following.LOOK_SECONDS", 0.01)
    shake(tiny_guide(), 0.2).save_pretrained("newer")
    options = "feedback.store=store", "feedback.holdout=0", "feedback.explore=0"
    versions, answers, going = Versions(Path("store")), [], True

    def traffic(client):
        while going:
            answers.append(client.post("/v1/guidance", json={"inputs": [{"task": str(len(answers))}]}).status_code)

    def hint_once_serving(client, version):
        deadline = time.monotonic() + 60
        while client.get("/health").json()["version"] != version:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return ask(client)["text"]

    with served(*options) as client:
        thread = Thread(target=traffic, args=(client,), daemon=True)
        thread.start()
        first = versions.current
        hints = [hint_once_serving(client, first), hint_once_serving(client, versions.promote(Path("newer"), first))]
        run_feedback(config("store=store", "action=rollback", name="feedback"))
        hints.append(hint_once_serving(client, first))
        going = False
        thread.join()
    assert hints[0] == hints[2] != hints[1] and set(answers) == {200}
    with pytest.raises(MempiError, match="no version to go back to"):
        versions.roll_back()
    newer = versions.promote(Path("newer"), first)
    with pytest.raises(MempiError, match="replaced during the update"):
        versions.promote(Path("guide"), first)
    with served(*options) as client:  # a restart keeps the update
        assert client.get("/health").json()["version"] == newer
    run_feedback(config("store=store", name="feedback"))
    assert f"version {first}, with 0% held out: unknown" in capsys.readouterr().out


# Each period has its conversations, holdout, and success without a hint and with one.
WORLDS = {
    "small": [(200, 0.1, 0.4, 0.6)],
    "no effect": [(500, 0.1, 0.5, 0.5)],
    "mostly won": [(500, 0.1, 0.8, 0.93)],
    "holdout and traffic change": [(200, 0.5, 0.2, 0.3), (400, 0.1, 0.7, 0.8)],
}


@pytest.mark.parametrize(("world", "continuous"), [*((name, False) for name in WORLDS), variant("no effect", True)])
def test_the_interval_covers_the_true_effect(world, continuous):
    rng = random.Random(0)
    periods = WORLDS[world]
    true = periods[0][3] - periods[0][2]

    def outcomes():
        for count, holdout, without, with_hint in periods:
            for _ in range(count):
                arm, mean = ("held-out", without) if rng.random() < holdout else ("usual", with_hint)
                yield "v", holdout, arm, 100 * rng.betavariate(2, 3) if continuous else float(rng.random() < mean)

    intervals = list(filter(None, (effect(outcomes())["interval"] for _ in range(1000))))
    coverage = sum(low <= true <= high for low, high in intervals) / len(intervals)
    assert len(intervals) > 950 and 0.93 <= coverage <= 0.97
