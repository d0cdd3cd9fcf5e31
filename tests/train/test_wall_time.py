import time
from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import pytest
from helpers import config

from mempi import MempiError
from mempi_train import wall_time
from mempi_train.wall_time import Pace, allocation, wall_time_lines

# With 10 steps of 4.5 s, an episode and its reset take 360 s.
ONE_DEPLOYMENT = Pace("webarena", start_seconds=15, reset_seconds=300, workers=1)


@cache
def composed():
    return config("experiment=paper_webarena")


@pytest.fixture
def paper(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    return deepcopy(composed())


def test_the_estimate_follows_the_scarcest_resource_and_warns_only_past_the_allocation(paper):
    paper.dry_run_hours = 240
    estimate, warning = wall_time_lines(paper, 24_000, ONE_DEPLOYMENT, 1)
    assert "about 100 days at 10 steps an episode, or 125 days at 30" in estimate
    assert "allocation of 10 days (dry_run_hours): it needs 10 of them. Raise the number of env.replicas" in warning
    twenty = Pace("webarena", 15, 300, workers=20)
    (estimate,) = wall_time_lines(paper, 24_000, twenty, 1)
    assert "about 5.0 days" in estimate
    paper.agent["requests_per_minute"] = 10
    estimate, warning = wall_time_lines(paper, 24_000, twenty, 1)
    assert "about 17 days" in estimate and "Raise agent.requests_per_minute" in warning


def test_the_allocation_is_slurms(paper, monkeypatch):
    assert allocation(paper) is None
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 10**6))
    assert allocation(paper).seconds == pytest.approx(10**6, rel=0.01)
    hydra = SimpleNamespace(launcher={"timeout_min": 60, "max_num_timeout": 2})
    monkeypatch.setattr(wall_time, "HydraConfig", SimpleNamespace(initialized=lambda: True, get=lambda: hydra))
    assert allocation(paper).seconds == 3 * 3600
    paper.dry_run_hours = 0
    with pytest.raises(MempiError, match="dry_run_hours must be above 0"):
        paper.check()
