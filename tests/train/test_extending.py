"""Going on from a finished run."""

import logging
import shutil
from pathlib import Path

import pytest
import torch
from helpers import DOORS, ON_POLICY, read_jsonl
from safetensors.torch import load_file

from mempi import MempiError
from mempi_train import train

RUN = ["experiment=smoke", *DOORS, "memories=[]", "distill.enabled=false", "algo.imitation_weight=0"]


def run(steps, *overrides, folder="out"):
    return train(output_dir=folder, overrides=[*RUN, "algo.validate_every=2", f"algo.steps={steps}", *overrides])


def weights(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


def same(first, second):
    return all(torch.equal(tensor, weights(second)[name]) for name, tensor in weights(first).items())


def steps_taken(folder="out"):
    return [line["step"] for line in read_jsonl(f"{folder}/metrics.jsonl") if line["stage"] == "reinforce"]


def test_at_a_constant_rate_an_extended_run_equals_a_long_one():
    constant = ON_POLICY, "algo.final_rate_share=1"
    run(4, *constant, folder="long")
    run(2, *constant)
    assert not same("out/checkpoints/step-000002", "long/checkpoints/step-000004")
    run(4, *constant)
    assert same("out/checkpoints/step-000004", "long/checkpoints/step-000004")
    assert same("out/guide", "long/guide") and steps_taken() == [1, 2, 3, 4]


@pytest.mark.parametrize("staleness", [0, 2])
def test_the_shorter_runs_guide_and_table_are_kept_and_the_rate_is_told(staleness, caplog):
    options = "memories=[mempi]", "algo.learning_rate=0.01", f"algo.max_staleness={staleness}"
    run(2, *options)
    before = Path("out/results.json").read_text()
    with caplog.at_level(logging.INFO):
        assert "mempi" in run(5, *options).results
    assert "from step 2 to step 5" in caplog.text and "0.0065 at the next step and 0.003 at the last" in caplog.text
    assert Path("out/earlier/1/results.json").read_text() == before and Path("out/earlier/1/guide").is_dir()
    assert steps_taken() == [1, 2, 3, 4, 5]


def test_a_run_without_stage_two_gets_one():
    run(0)
    run(2)
    assert steps_taken() == [1, 2]


def test_a_refusal_names_a_way_forward_that_works():
    run(2)
    for steps, more in ((1, ()), (3, ("algo.clip=0.1",))):
        with pytest.raises(MempiError, match=r"only upwards.*guide\.checkpoint=out and another output_dir"):
            run(steps, *more)
    shutil.rmtree("out/checkpoints")
    with pytest.raises(MempiError, match=r"checkpoints are gone.*guide\.checkpoint=out"):
        run(3)
    run(1, "guide.checkpoint=out", folder="next")
    assert same("next/distilled", "out/guide")


def test_a_run_that_is_named_by_its_options_points_to_the_shorter_one(caplog):
    shorter = run(0, folder=None).folder
    with caplog.at_level(logging.INFO):
        assert run(1, folder=None).folder != shorter
    assert f"give output_dir=outputs/{shorter.name}" in caplog.text
