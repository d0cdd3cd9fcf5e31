"""The real client, offline or against a dead port on loopback; what it wrote is read back from its own files."""

import json
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import need_module
from helpers import DOORS, evaluated, read_jsonl, tiny_guide

from mempi import MempiError
from mempi_eval import cli, evaluate
from mempi_eval.wandb_tracker import _guide_artifact

STORED = Path(__file__).parents[1] / "stored"
BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _no_account(monkeypatch, tmp_path):
    need_module("wandb")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_MACHINE_INFO"):
        monkeypatch.setenv(name, "true")


def records(folder):
    """W&B's transaction log has LevelDB's framing."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = next(folder.glob("*.wandb")).read_bytes(), HEADER, b""
    while place < len(data):
        if BLOCK - place % BLOCK < HEADER:
            place += BLOCK - place % BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, place)
        whole += data[place + HEADER : place + HEADER + length]
        place += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def items(updates):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in updates}


def read_back(run_folder):
    runs = {}
    for folder in Path(run_folder, "wandb").glob("offline-run-*"):
        found = list(records(folder))
        start = next(each.run for each in found if each.HasField("run"))
        runs[start.display_name] = {
            "start": start,
            "history": [items(each.history.item) for each in found if each.HasField("history")],
            "summary": items(item for each in found for item in each.summary.update),
            "artifacts": {each.artifact.type: each.artifact for each in found if each.HasField("artifact")},
            "tables": {p.name.split("_")[0]: json.loads(p.read_text()) for p in folder.rglob("*.table.json")},
        }
    return runs


def command(name, *options):
    program = Path(sys.executable).with_name(f"mempi-{name}")
    return subprocess.run([program, "logger=wandb", *options], capture_output=True, text=True, check=True).stderr


def test_a_guide_is_sent_without_the_users_files_beside_it():
    tiny_guide().save_pretrained("guide")
    Path("guide/.env").write_text("mine")
    sent = set(_guide_artifact(Path("guide"), "run-guide").manifest.entries)
    assert "guide.json" in sent and ".env" not in sent


def test_an_offline_run_has_the_curves_tables_and_artifacts():
    memories = "memories=[none,mempi_forced]"
    said = command("train", "experiment=smoke", "output_dir=run", memories, "+memory.retry.api_key=swordfish")
    assert "wandb sync run/wandb/offline-run-*" in said
    runs, results = read_back("run"), json.loads(Path("run/results.json").read_text())["results"]
    assert {name: (run["start"].run_group, run["start"].job_type) for name, run in runs.items()} == {
        "run": ("run", "train"),
        "none": ("run", "memory"),
        "mempi_forced": ("run", "memory"),
    }
    job = runs["run"]
    assert items(job["start"].config.update)["algo"]["steps"] == 2
    assert [row["reinforce/step"] for row in job["history"] if "reinforce/reward" in row] == [1, 2]
    assert all(any(name in row for row in job["history"]) for name in ("distill/loss", "validation/success"))
    comparison, episodes = job["tables"]["comparison"], job["tables"]["episodes"]
    assert [row[comparison["columns"].index("success")] for row in comparison["data"]] == [
        r["success"] for r in results
    ]
    assert sum(bool(row[episodes["columns"].index("hint")]) for row in episodes["data"]) == 4
    stored = {kind: {entry.path for entry in each.manifest.contents} for kind, each in job["artifacts"].items()}
    assert stored["dataset"] == {"bank.jsonl"} and {"guide.json", "adapter_model.safetensors"} <= stored["model"]
    for row in results:
        run = runs[row["memory"]]
        assert run["summary"]["success"] == run["history"][row["tasks"] - 1]["eval/success"] == row["success"]
        (final,) = [line for line in run["history"] if "learning/final_test_success" in line]
        assert final["learning/episodes_paid"] == row["total_fit_episodes"]
    learning, hints = job["tables"]["learning"], job["tables"]["hints"]
    assert len(learning["data"]) == 2
    assert {type(row[hints["columns"].index("hint")]) for row in hints["data"]} == {str}
    assert not any(b"swordfish" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_an_offline_run_is_marked_to_resume_when_synced():
    script = (
        "from pathlib import Path; from mempi_eval.wandb_tracker import WandbTracker\n"
        "with WandbTracker(mode='offline').tracking(Path('run'), {}, 'train'): pass"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert read_back("run")["run"]["start"].resume


def test_a_finished_run_is_sent_with_its_curves():
    shutil.copytree(STORED / "run-3", "old")
    results = json.loads(Path("old/results.json").read_text())
    Path("old/results.json").write_text(json.dumps({**results, "results": results["results"][:1]}))
    evaluate(overrides=["send=[ol*]", "logger=wandb", "logger.mode=offline"])
    runs = read_back("old")
    for stage, name in {"distill": "loss", "reinforce": "reward", "validation": "success"}.items():
        sent = [
            (row[f"{stage}/step"], row[f"{stage}/{name}"]) for row in runs["old"]["history"] if f"{stage}/step" in row
        ]
        assert (
            sent == [(row["step"], row[name]) for row in read_jsonl("old/metrics.jsonl") if row["stage"] == stage] != []
        )
    assert set(runs["old"]["artifacts"]) >= {"model", "dataset"} and "episodes" in runs["old"]["tables"]
    assert runs["none"]["summary"]["success"] == results["results"][0]["success"]


def test_what_cannot_be_sent_is_an_error(monkeypatch):
    shutil.copytree(STORED / "run-1", "old")
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    for options, message in {
        "send=[absent] logger=wandb": "no folder of a finished run",
        "send=[old]": "give logger=wandb",
        "send=[old] logger=wandb logger.mode=offline": "did not reach W&B",
    }.items():
        with pytest.raises(MempiError, match=message):
            evaluate(overrides=options.split())


@pytest.mark.variant
@pytest.mark.parametrize("is_sent_later", [False, True])
def test_a_sweeps_runs_are_named_by_what_differs_in_one_group(is_sent_later, monkeypatch):
    logger = ["logger=wandb", "logger.mode=offline"]
    options = *DOORS, "output_dir=study", "rollout.max_steps=1,2", *([] if is_sent_later else logger)
    monkeypatch.setattr(sys, "argv", ["eval", "--multirun", *options])
    cli.main()
    if is_sent_later:
        evaluate(overrides=["send=[study/*]", *logger])
    runs = {name: run for folder in Path("study").iterdir() for name, run in read_back(folder).items()}
    assert {"rollout.max_steps=1", "rollout.max_steps=2", "rollout.max_steps=2 none", "table"} <= set(runs)
    (group,) = {run["start"].run_group for run in runs.values()}
    assert group.startswith("rollout.max_steps-") and len(runs["table"]["tables"]["settings"]["data"]) == 2


def test_an_outage_does_not_stop_a_run(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    said = command("eval", "agent=reference", "max_tasks.test=2", "output_dir=run", "logger.timeout=2")
    assert "going on offline" in said and read_back("run")["none"]["summary"]["success"] == 1


def test_nor_does_a_client_that_fails(monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert evaluated(*DOORS, "logger=wandb", "logger.mode=offline")["results"]
