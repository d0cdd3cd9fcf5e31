import re
from pathlib import Path

import pytest
from helpers import config

from mempi import MempiError
from mempi_train.dry_run import dry_run
from mempi_train.gpu_estimates import GpuEstimate, nominal_bytes

PAPER = ["paper_alfworld", "paper_lifelong", "paper_one_gpu", "paper_webarena", "paper_workarena"]


@pytest.fixture(autouse=True)
def _no_weights(monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("loaded weights"))


def test_a_sound_set_up_is_ready_and_nothing_is_written(capsys):
    dry_run(config("dry_run=true"))
    said = capsys.readouterr().out
    assert "180 to train on" in said and "Stage 2 1,440, collection 1,440, validation 300, comparison 800" in said
    assert "missing" not in said and not list(Path().iterdir())


@pytest.mark.parametrize("experiment", PAPER)
@pytest.mark.usefixtures("alfworld_data", "sandbox", "mariadb")
def test_the_papers_experiments_go_as_far_as_they_can(experiment, endpoint, data, monkeypatch, capsys):
    places = {
        "ALFWORLD_DATA": data / "alfworld",
        "LIFELONG_DATA": data / "lifelongagentbench",
        "OPENAI_BASE_URL": endpoint.url,
    }
    for name, value in places.items():
        monkeypatch.setenv(name, str(value))
    settings = config(f"experiment={experiment}", "env.workers=1")
    assert (settings.guide.model, settings.algo.group_size, settings.algo.steps) == ("Qwen/Qwen2.5-7B-Instruct", 4, 200)
    assert len(settings.compared) == (5 if experiment == "paper_one_gpu" else len(settings.memory))
    estimate = GpuEstimate(settings, 1)  # one rank holds the most
    assert estimate.fits(nominal_bytes(40 if experiment == "paper_one_gpu" else 80)) and not estimate.uncounted
    try:
        dry_run(config(f"experiment={experiment}", "env.workers=1", "guide.model=./absent-7B"))
    except MempiError as error:
        missing = str(error)
    said = capsys.readouterr().out
    assert ("tasks" in missing) == (experiment not in ("paper_alfworld", "paper_one_gpu")) and "guide" in missing, said
    assert "ok       endpoint" in said and len(endpoint.requests) == 1 and "API tokens: about" in said
    assert 16 < int(re.search(r"GPU memory: about (\d+) GiB", said)[1]) < 80 and "Stage 2 update" in said


def test_a_cap_on_cost_or_tokens_is_planned_for_or_refused(endpoint, capsys):
    options = ["experiment=smoke", "memories=[none,mempi]", *endpoint.options, "agent.input_price=1000"]
    for cap in ("max_cost=1", "max_tokens=9"):
        with pytest.raises(MempiError, match="not ready: budget"):
            dry_run(config(*options, f"spending.{cap}"))
        assert "the cap on tokens or cost is too small" in capsys.readouterr().out
    dry_run(config(*options, "spending.max_cost=500"))
    said = capsys.readouterr().out
    assert "9 for the comparison" in said and 0 < float(re.search(r"costing ([\d.]+)", said)[1]) <= 500


def test_a_refused_key_is_named(endpoint, capsys):
    endpoint.script = [(401, "{}", {})]
    with pytest.raises(MempiError, match="not ready: endpoint m at"):
        dry_run(config("experiment=smoke", *endpoint.options))
    assert "check the key in $OPENAI_API_KEY" in capsys.readouterr().out
