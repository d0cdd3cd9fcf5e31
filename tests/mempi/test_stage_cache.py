import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from mempi.runtime.stage_cache import log, make_once


def test_a_run_that_must_wait_for_a_stage_says_so_and_then_reuses_it(tmp_path, caplog, monkeypatch):
    folder = tmp_path / "bank"
    announced = threading.Event()
    caplog.set_level(logging.INFO, log.name)
    monkeypatch.setattr(log, "filters", [lambda record: "waiting" in record.msg and announced.set()])
    second = []

    with ThreadPoolExecutor(1) as pool:

        def make(draft):
            assert not announced.is_set()
            second.append(pool.submit(make_once, folder, lambda _: None))
            assert announced.wait(60)

        assert make_once(folder, make)
        assert not second[0].result()
