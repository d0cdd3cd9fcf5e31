import importlib
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import variant
from helpers import config, tiny_guide

from mempi.sizing.peak_memory import GIB
from mempi.sizing.shapes import QWEN_7B, Shape, shape_of
from mempi_train.gpu_estimates import GpuEstimate, gpu_memory_lines, nominal_bytes

ROOT = Path(__file__).parents[2]
SEVEN_B = 2 * QWEN_7B.weights


def parts(*overrides, ranks=8):
    return GpuEstimate(config("experiment=paper_alfworld", *overrides), ranks).parts(nominal_bytes(80))


def test_every_stage_and_every_memory_with_a_model_is_counted():
    found = parts()
    stages = {"Stage 1", "Stage 2 sampling", "Stage 2 update", "Stage 2 validation"}
    guides = {"distilled", "shuffled", "random_gate", "mempi_forced", "mempi", "mempi_retry", "prompted"}
    trained = {"consolidating", "expert_iteration", "memory_r1", "peam", "parammem", "parammem_prefix"}
    assert set(found) == stages | guides | trained | {"paramagent", "paramagent_plus"}
    assert min(found.values()) > SEVEN_B


@pytest.mark.variant
def test_a_second_model_is_added_where_it_is_loaded():
    alone = parts()
    added = parts("sampler.engine=vllm", "llm=local", "llm.name=Qwen/Qwen2.5-7B-Instruct")
    larger = {name for name, size in added.items() if size > alone.get(name, 0) + SEVEN_B}
    assert {"Stage 2 sampling", "Stage 2 update", "reflexion", "parammem"} <= larger
    assert not larger & {"Stage 1", "mempi", "peam"}


@pytest.mark.variant
def test_full_fine_tuning_fits_only_when_it_is_sharded():
    def fits(strategy):
        whole = ["guide.lora.enabled=false", "memories=[mempi]", f"distributed={strategy}"]
        return GpuEstimate(config("experiment=paper_alfworld", *whole), 8).fits(nominal_bytes(80))

    assert fits("zero3") and not fits("ddp")


@pytest.mark.variant
def test_a_checkpoint_brings_its_own_model():
    tiny_guide().save_pretrained("guide")
    assert parts("guide.checkpoint=guide", "memories=[none]")["Stage 2 update"] < GIB


@pytest.mark.variant
def test_a_model_that_cannot_be_read_is_named():
    assert "unknown, as the config of ./absent" in next(gpu_memory_lines(config("guide.model=./absent")))
    *_, last = gpu_memory_lines(config("experiment=smoke", "memories=[peam]", "memory_models.small=./absent"))
    assert last.endswith("unknown: memory.peam")


def test_the_weights_are_counted_from_the_config():
    small = shape_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert replace(small, other_weights=0) == Shape(30, 576, 1536, 9, 3, 49152, tied=True)
    assert small.weights == 134_515_008 and shape_of("./absent-14B").weights == 14e9
    QWEN_7B.config().save_pretrained("qwen")
    assert shape_of("qwen") == QWEN_7B


@pytest.mark.parametrize(
    "part", ["Stage 2 update", variant("Stage 2 sampling"), variant("parammem"), variant("memory_r1")]
)
def test_it_agrees_with_torchs_tracker(part, monkeypatch):
    """With one layer and a small vocabulary, so that the weights hide no error in the activations."""
    monkeypatch.syspath_prepend(ROOT / "eval/benchmarks")
    benchmark = importlib.import_module("memory_estimate")
    shape = replace(QWEN_7B, layers=1, vocabulary=8192)
    options = ["experiment=paper_alfworld", "algo.tasks_per_step=1", "memory.memory_r1.writes=true"]
    case = options, shape, nominal_bytes(80), part
    assert benchmark.estimated(*case) == pytest.approx(benchmark.tracked(*case), rel=0.1)
