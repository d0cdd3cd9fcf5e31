import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from conftest import variant
from packaging.requirements import Requirement

from mempi.gpu_check.command import main
from mempi.guide import decoding, scoring, storage
from mempi.models.attention import Tree

ROOT = Path(__file__).parents[1]
QUICK = ["--device=cpu", "--tiny", "--prompt-tokens=16", "--step-tokens=16"]


def results(table):
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    return {name: status for name, status, _ in rows[1:]}


def link_libraries(folder, *names):
    """Fills the folder with those installed libraries and what they depend on."""
    wanted, linked = list(names), set()
    while wanted:
        library = metadata.distribution(wanted.pop())
        if library.name not in linked:
            linked.add(library.name)
            needs = map(Requirement, library.requires or [])
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            for top in {line.split(",")[0].split("/")[0] for line in library.read_text("RECORD").splitlines()}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(library.locate_file(top))


def test_it_passes_in_a_python_that_has_only_torch_transformers_and_peft(tmp_path):
    link_libraries(tmp_path, "torch", "transformers", "peft")
    assert not (tmp_path / "hydra").exists()
    done = subprocess.run(
        ["make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable} -S", "ARGS=--device cpu --tiny"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = results(done.stdout)
    assert found.pop("beside TRL") == "skipped" and "needs trl and hydra" in done.stdout
    assert set(found.values()) == {"ok"} and {"scoring, 600 tokens", "Stage 2 step", "export and reload"} < set(found)
    assert "kernels: flash" in done.stdout


def hints_see_each_other(monkeypatch):
    monkeypatch.setattr("mempi.guide.prefix_trees.Tree", lambda trunk, mask: Tree(trunk, torch.zeros_like(mask)))
    return {"trees"}  # the guide's own trial finds this, and falls back to plain scoring


def three_separate_faults(monkeypatch):
    def half_the_gradient(logits, *rest, read=scoring.read_logits):
        return read((logits + logits.detach()) / 2, *rest)

    monkeypatch.setattr(scoring, "read_logits", half_the_gradient)
    monkeypatch.setattr(decoding, "positions", torch.zeros_like)
    monkeypatch.setattr(storage, "read_head", lambda *_: 1 / 0)
    small = {"small float32 model: scoring", "small float32 model: sampling"}
    return small | {"scoring, 16 tokens", "sampling", "export and reload"}


@pytest.mark.parametrize("damage", [variant(hints_see_each_other), three_separate_faults])
def test_a_fault_fails_its_own_checks_and_the_others_still_run(damage, monkeypatch, capsys):
    monkeypatch.setattr("mempi.gpu_check.command.SMALL_TOKENS", 16)
    expected = damage(monkeypatch)
    assert main([*QUICK, "--no-trl"]) == 1
    found = results(capsys.readouterr().out)
    assert {name for name, status in found.items() if status != "ok"} == expected and found["Stage 2 step"] == "ok"


def test_without_a_gpu_it_gives_the_versions_and_builds_no_7b_model(monkeypatch, capsys):
    monkeypatch.setattr("mempi.gpu_check.machine.pick_device", lambda _: torch.device("cpu"))
    assert main([]) == 1
    said = capsys.readouterr().out
    assert results(said) == {"versions": "ok", "device": "FAILED"} and "--device cpu --tiny" in said


def test_an_impossible_shape_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--shape", "2", "64", "128", "5", "2", "512"])
    assert "WIDTH must be a multiple" in capsys.readouterr().err


@pytest.mark.variant
def test_the_benchmark_beside_trl_is_run(capsys):
    assert main(QUICK) == 0
    assert results(capsys.readouterr().out)["beside TRL"] == "ok"
