"""Messages and heartbeats between two ranks that share this process and a real store."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from unittest.mock import Mock

import pytest

from mempi.errors import MempiError, SpendingCapError
from mempi.runtime.distributed import world as world_module
from mempi.runtime.distributed.launch import _job_store
from mempi.runtime.distributed.placement import Placement
from mempi.runtime.distributed.world import World
from mempi.utils.spending import SpendingMeter


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(world_module, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(world_module, "_end_process", Mock())  # it would end pytest
    store, _ = _job_store(Placement(), 10)
    worlds = World(store, 0, 2), World(store.clone(), 1, 2)
    yield worlds
    for world in worlds:
        world.leave()


def test_messages_arrive_whole_and_in_order(ranks, monkeypatch):
    main, other = ranks
    monkeypatch.setattr(world_module, "PIECE_BYTES", 100)
    messages = [None, random.Random(0).randbytes(1000).hex(), {"last": []}]
    for message in messages:
        other.send(0, message)
    assert not other.has_message(0)
    assert [main.receive(1) for _ in messages] == messages and not main.has_message(1)


def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not(ranks):
    main, other = ranks
    for world in ranks:
        world.watch({}, 0.3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (time.sleep(0.5), other.all_gather("slow")))
        assert main.all_gather("quick") == ["quick", "slow"]
    other.leave()
    with pytest.raises(MempiError, match=r"rank 1 has not been heard from for 0.3 s \(distributed.timeout\)"):
        main.barrier()


def test_a_rank_ends_when_the_store_of_a_frozen_rank_zero_gives_no_answer(ranks, monkeypatch):
    causes = SimpleQueue()
    thawed = Event()
    monkeypatch.setattr(world_module, "_end_process", causes.put)
    other = ranks[1]
    other.store = Mock()
    other.store.clone().add = lambda *_: thawed.wait(10)
    other.watch({}, 0.05)
    assert causes.get(timeout=10) == "rank 0 has not been heard from for 0.05 s (distributed.timeout)"
    thawed.set()


def test_the_cap_counts_what_another_rank_spends_meanwhile(ranks):
    main, other = ranks
    for world in ranks:
        world.meter = SpendingMeter(max_tokens=10)
        world.meter.add(3, 3, 0.0)
        world.meter.permit()
    for world in ranks:
        world.watch({}, 10)
    deadline = time.monotonic() + 10
    main.wait_until(lambda: other.meter.spent["requests"] == 2 or time.monotonic() > deadline)
    with pytest.raises(SpendingCapError):
        other.meter.permit()
