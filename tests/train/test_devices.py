"""GPUs that torch cannot use, with a script for nvidia-smi and stand-ins for torch's queries."""

import logging
import os
from pathlib import Path

import pytest
import torch
from conftest import need_module
from helpers import DOORS, config, evaluated

from mempi import MempiError
from mempi.models import gpus
from mempi.models.loading import pick_device
from mempi.runtime.distributed.placement import find_placement
from mempi_configs.devices import check_gpus
from mempi_eval.pipeline import run_evaluation
from mempi_train.commands.serve import serve
from mempi_train.launching import run_training

CARDS = "for n in 1 2 3 4 5 6 7 8; do echo 'NVIDIA A100, 535.104'; done"
RANKS = "distributed=ddp"


def too_old():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it")


@pytest.fixture
def machine(monkeypatch):
    def make(smi=CARDS, built=True, starts=True, capabilities=((8, 0),) * 8, kernels="sm_75 sm_80 sm_90a compute_120"):
        Path("nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: built and starts)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities) * built)
        monkeypatch.setattr(torch.cuda, "init", (lambda: None) if starts else too_old)
        monkeypatch.setattr(torch.cuda, "get_arch_list", kernels.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla")
        gpus._installed_gpus.cache_clear()

    yield make
    gpus._installed_gpus.cache_clear()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"starts": False}, r"8 × NVIDIA A100 with driver 535\.104.*too old \(found version 12020\)"),
        ({"built": False}, "8 × NVIDIA A100.*is CPU-only"),
        ({"capabilities": [(7, 0)] * 8}, r"GPU 0, Tesla, has compute capability 7\.0"),
        ({"smi": "echo Driver/library version mismatch; exit 18", "starts": False, "capabilities": []}, "reboot"),
    ],
)
def test_unusable_gpus_stop_a_run_before_its_ranks_start(state, cause, machine, monkeypatch):
    machine(**state)
    monkeypatch.setattr("mempi_train.launching.run_on_ranks", lambda *_: pytest.fail("ranks were started"))
    settings = config("experiment=smoke", RANKS)
    with pytest.raises(MempiError, match=rf"{cause}.*guide\.device=cpu.*CUDA_VISIBLE_DEVICES"):
        run_training(settings)
    with pytest.raises(MempiError, match=cause):
        pick_device("cuda")
    assert pick_device("auto").type == "cpu" and find_placement(settings.distributed).size == 1


def test_they_stop_a_comparison_and_a_server(machine):
    need_module("fastapi")
    machine(starts=False)
    with pytest.raises(MempiError, match="too old"):
        run_evaluation(config(*DOORS, "memories=[prompted]", name="eval"))
    with pytest.raises(MempiError, match=r"too old.* device=cpu"):
        serve(config("checkpoint=guide", name="serve"))


def test_the_cpu_can_be_chosen_and_the_log_says_so_once(machine, caplog):
    machine(starts=False)
    with caplog.at_level(logging.INFO):
        run_training(config("experiment=smoke", RANKS, "guide.device=cpu", "stop_after=distill", "distill.epochs=1"))
    assert [each for each in caplog.messages if each.startswith("device")] == [
        "device: cpu in float32 for guide, agent"
    ]


def test_a_run_that_loads_no_model_is_not_stopped(machine):
    machine(starts=False)
    assert evaluated(*DOORS, "memories=[none]")
    check_gpus(config(*DOORS, "stop_after=bank"))


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_are_no_fault(visible, machine, monkeypatch):
    machine(built=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.gpu_fault() is None


def test_a_driver_without_cards_is_no_fault(machine):
    machine(smi="echo No devices were found; exit 6", starts=False, capabilities=[])
    assert gpus.gpu_fault() is None


def test_only_the_cards_that_the_ranks_take_need_kernels(machine):
    machine(capabilities=[(8, 9), (9, 0), (13, 0), (6, 1)])
    check_gpus(config(RANKS, "distributed.num_processes=3"))
    settings = config(RANKS)
    assert find_placement(settings.distributed).size == 4
    with pytest.raises(MempiError, match="GPU 3"):
        check_gpus(settings)
    with pytest.raises(MempiError, match="'cuda:4' is not available"):
        pick_device("cuda:4")
