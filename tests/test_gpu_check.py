import os
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from conftest import variant
from packaging.requirements import Requirement

from mempi.gpu_check import libraries, setting
from mempi.gpu_check.command import main
from mempi.gpu_check.table import Result
from mempi.guide import decoding, scoring, storage
from mempi.models.attention import Tree
from mempi.sizing.floors import Ceilings, Floors

ROOT = Path(__file__).parents[1]
QUICK = ["--device=cpu", "--tiny", "--prompt-tokens=16", "--step-tokens=16"]
IN_PROCESS = ["float32", "trees", "scoring", "sampling", "decoding", "update", "reload"]


def results(table):
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    return {name: status for name, status, *_ in rows[1:]}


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
    statuses = results(done.stdout)
    skipped = {name.split("-")[0] for name, status in statuses.items() if status == "skipped"}
    assert skipped == {"abstention", "run", "memory", "step", "trl"} and "hydra-core is missing" in done.stdout
    assert {statuses[name] for name in ("scoring-600", "decoding", "update", "reload")} == {"ok"}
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
    return {"float32-scoring", "float32-sampling", "scoring-16", "sampling", "reload"}


@pytest.mark.parametrize("damage", [variant(hints_see_each_other), three_separate_faults])
def test_a_fault_fails_its_own_checks_and_the_others_still_run(damage, monkeypatch, capsys):
    expected = damage(monkeypatch)
    assert main([*IN_PROCESS, *QUICK]) == 1
    statuses = results(capsys.readouterr().out)
    assert {name for name, status in statuses.items() if status != "ok"} == expected and statuses["update"] == "ok"


def test_without_a_gpu_it_gives_the_versions_and_builds_no_7b_model(monkeypatch, capsys):
    monkeypatch.setattr("mempi.gpu_check.machine.pick_device", lambda _: torch.device("cpu"))
    assert main([]) == 1
    said = capsys.readouterr().out
    assert results(said) == {"versions": "ok", "device": "FAILED"} and "--device cpu --tiny" in said


def test_an_impossible_shape_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--shape", "2", "64", "128", "5", "2", "512"])
    assert "WIDTH must be a multiple" in capsys.readouterr().err


def test_rows_are_chosen_by_name(capsys):
    assert main(["step", "trl", "--list", "--skip", "step-512", "--no-trl"]) == 0
    assert capsys.readouterr().out.split() == ["step-4096-3", "step-4096-8"]
    with pytest.raises(SystemExit):
        main(["decodng"])
    assert "there is no row 'decodng'; the rows are" in capsys.readouterr().err


def test_a_row_is_printed_before_the_next_begins(monkeypatch, capsys):
    def interrupted(_):
        assert results(capsys.readouterr().out)["trees"] == "ok"
        raise KeyboardInterrupt

    monkeypatch.setattr("mempi.gpu_check.speed.check_update", interrupted)
    assert main(["trees", "update", *QUICK]) == 130


def test_a_library_that_is_too_old_is_named(monkeypatch):
    versions = {"torch": "2.100.0+cu130", "transformers": "5.17.0", "peft": None}
    monkeypatch.setattr(libraries, "installed_version", versions.get)
    message = r": transformers 5.17.0 is too old, as mempi needs 5\.\d+ or later; peft is missing"
    with pytest.raises(SystemExit, match=message):
        runpy.run_module("mempi.gpu_check", run_name="__main__")


def test_the_floors_of_the_papers_step_on_an_h100(tmp_path):
    paper = setting.Setting(setting.Sizes(), "cpu", "bfloat16", tmp_path)
    floors = Floors(paper.model, paper.sizes.largest_batch, Ceilings(3e12, 7e14))
    # 14.5 GB of weights and 4.1 GB of cache; and two passes of 6.7 billion weights over 16 trees.
    assert floors.token == pytest.approx(18.6e9 / 3e12, rel=0.01)
    assert floors.update == pytest.approx(4 * 6.7e9 * 16 * 4864 / 7e14, rel=0.15)


def test_a_target_is_judged_only_on_cuda_at_the_papers_sizes(tmp_path, monkeypatch):
    passed = Result("ok", "12 ms")
    paper = setting.Setting(setting.Sizes(), "cpu", "auto", tmp_path)
    assert paper.with_target(passed, "10 ms", False) == passed
    monkeypatch.setattr(setting, "pick_device", lambda _: torch.device("cuda"))
    assert [paper.with_target(passed, "10 ms", is_met).status for is_met in (True, False)] == ["ok", "missed"]
    paper.sizes = setting.Sizes(tasks=2)
    assert paper.with_target(passed, "10 ms", False) == passed


@pytest.mark.parametrize("row", ["step-16-3", variant("abstention"), variant("run"), variant("trl")])
def test_the_real_trainer_and_server_are_run(row, capsys):
    assert main([row, *QUICK]) == 0
    assert results(capsys.readouterr().out)[row] == "ok"


@pytest.mark.variant
def test_every_stage_runs_for_its_peak_memory(capsys):
    assert main(["memory", "--device=cpu", "--tiny"]) == 0
    assert "Stage 1, Stage 2 sampling, Stage 2 update, Stage 2 validation ran" in capsys.readouterr().out
