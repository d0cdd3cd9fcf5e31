"""WorkArena's real set-up code, with a site on loopback for ServiceNow and a file for the Hub's pool."""

import json
from pathlib import Path

import pytest
from conftest import need_module
from endpoints import FakeEndpoint

from mempi import MempiError
from mempi_envs.web.actions import checked_call
from mempi_envs.web.env import WebSuite
from mempi_envs.web.workarena import SETTINGS, Workarena


@pytest.fixture
def suite(monkeypatch):
    need_module("browsergym.workarena")
    for name in (*SETTINGS, "SNOW_INSTANCE_POOL"):
        monkeypatch.delenv(name, raising=False)

    def download(**_):
        return Path("pool.json").resolve(strict=True)

    monkeypatch.setattr("browsergym.workarena.instance.hf_hub_download", download)
    monkeypatch.setattr(WebSuite, "check", lambda _: None)  # which starts a browser
    return Workarena(["all-menu"])


@pytest.fixture
def site():
    with FakeEndpoint() as server:
        yield server


def write_pool(*sites):
    Path("pool.json").write_text(json.dumps([{"u": each.url, "p": "AAAA"} for each in sites]))


def test_the_pool_is_accepted_while_one_instance_works(suite, site):
    with FakeEndpoint() as broken:
        broken.site_status = 503
        write_pool(broken, site)
        suite.check()
        site.site_status = 503
        with pytest.raises(MempiError, match=r"no instance of its pool works.*HTTP 503"):
            suite.check()


def test_an_episode_may_go_to_the_instance_it_drew_and_an_outage_there_is_a_fault(suite, site):
    write_pool(site)
    make_task, seed = suite.task("all-menu/3")
    make_task(seed=seed)
    assert checked_call(f"goto('{site.url}/now')", suite.sites)
    suite.confirm_failure("all-menu/3")
    site.site_status = 503
    with pytest.raises(ConnectionError, match="HTTP 503"):
        suite.confirm_failure("all-menu/3")


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "granted access"), ("[]", "is empty"), ("{", "not a JSON list"), ("[{}]", "not a JSON list")],
)
def test_a_pool_that_cannot_be_read(text, message, suite):
    if text:
        Path("pool.json").write_text(text)
    with pytest.raises(MempiError, match=f"{message}.*of your own, set SNOW_INSTANCE_URL"):
        suite.check()


def test_a_site_of_ones_own_needs_no_pool(suite, site, monkeypatch):
    for name, value in zip(SETTINGS, (site.url, "admin", "x"), strict=True):
        monkeypatch.setenv(name, value)
    suite.check()
    site.site_status = 503
    with pytest.raises(MempiError, match="SNOW_INSTANCE_URL does not answer"):
        suite.check()
    for name in SETTINGS:
        monkeypatch.setenv(name, "")
    with pytest.raises(MempiError, match="unset all three"):
        suite.check()
