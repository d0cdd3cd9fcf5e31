"""The pages that show a guide, in Chromium."""

from pathlib import Path

import pytest
from helpers import DOORS, read_jsonl, shake, tiny_guide
from test_serving import serving

from mempi.feedback.store import FeedbackStore
from mempi.utils.files import write_jsonl
from mempi_train import train

HOSTILE = "<img src=x onerror='window.hit=1'>"


@pytest.fixture
def tab(browser):
    from playwright.sync_api import sync_playwright

    from mempi_envs.web.browser import find_browser

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_browser()).new_page()


def test_the_report_follows_hints_over_training(tab):
    options = ["experiment=smoke", *DOORS, "memories=[none]", "distill.enabled=false", "algo.imitation_weight=0"]
    options += ["algo.steps=2", "algo.validate_every=1"]
    train(output_dir="out", overrides=options)
    lines = read_jsonl("out/metrics.jsonl")
    for line, hint in zip((each for each in lines if each["stage"] == "validation"), ("a", "a", HOSTILE), strict=True):
        line["samples"] = [{**sample, "hint": hint} for sample in line["samples"]]
    write_jsonl(Path("out/metrics.jsonl"), lines)
    train(output_dir="out", overrides=options)
    tab.goto(Path("out/report.html").resolve().as_uri())
    assert sorted(tab.locator("#followed h4").all_inner_texts()) == ["8 locked", "8 open"]
    assert tab.locator("#followed td.prose").all_inner_texts() == ["a", "a", HOSTILE] * 2
    assert tab.locator("#followed .hint").all_inner_texts() == [HOSTILE] * 2 and not tab.evaluate("window.hit")


def test_the_servers_page_gives_the_guides_own_answer_and_records_nothing(tab):
    import httpx

    guide = shake(tiny_guide(), 0.2)
    guide.threshold = 0.0
    guide.save_pretrained("run/guide")
    with serving("checkpoint=run", "page=true", "feedback.store=store", "feedback.holdout=0.9") as url:
        tab.goto(url)
        tab.fill("#task", HOSTILE)
        tab.click("#ask")
        tab.get_by_text("The guide speaks").wait_for()
        assert tab.locator("#hint").text_content() == guide.advise(HOSTILE).text and not tab.evaluate("window.hit")
        for route, origin in (("preview", "http://localhost:1"), ("v1/guidance", url)):
            assert httpx.post(f"{url}/{route}", json={"task": "x"}, headers={"origin": origin}).status_code == 403
        assert httpx.post(f"{url}/preview", json={}).status_code == 400
    assert not FeedbackStore(Path("store")).outcomes()
