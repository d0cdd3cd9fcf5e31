"""What has been released keeps working, and what it stored keeps opening."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import need_module
from helpers import config, read_jsonl
from safetensors.torch import load_file
from surface import RELEASED, surface

from mempi.guide.prompt import PromptFormat
from mempi.utils.imports import locate
from mempi_configs.run_names import folder_for
from mempi_train.pipeline import run_training
from mempi_train.stages import reinforce

STORED = Path(__file__).parent / "stored"
SECOND_RUN = ["experiment=smoke", "guide.lora.rank=1", "max_tasks.test=2", "output_dir=old"]
THIRD_RUN = [
    *SECOND_RUN,
    *("algo=ppo", "algo.steps=4", "algo.save_every=1", "algo.validate_every=2", "checkpoints.keep=3"),
    "memories=[none,retrieval,peam,distilled,mempi]",
]
ONLINE = "compare.online=[consolidating,memory_tool]"


def state(folder):
    return json.loads((folder / "memory.json").read_text())["state"]


def test_the_released_surface_is_all_there_and_the_new_one_is_recorded():
    need_module("fastapi")
    released, now = set(RELEASED.read_text().splitlines()), surface()
    targets = {line for line in released if line.startswith("target mempi")}
    assert all(locate("_target_", line.split()[1]) for line in targets)
    assert not released - targets - now
    assert not now - released, "run python tests/surface.py"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ([], "run-5cfd4e8a6b"),
        (
            ["agent=openai", "agent.model=m", "agent.base_url=http://localhost/v1", "env=miniwob", "algo=ppo"],
            "run-f09578c476",
        ),
    ],
)
def test_a_command_of_the_second_release_names_the_same_folder(options, name):
    assert folder_for(config(*options), "run").name == name


def test_the_second_releases_memories_give_the_hints_that_they_gave():
    need_module("mem0")
    shutil.copytree(STORED / "run-2", "old", ignore=shutil.ignore_patterns("memories", "learned"))
    run_training(config(*SECOND_RUN, ONLINE, f"compare.fitted={STORED / 'run-2'}"))
    before, after = (
        [(each["memory"], each["task"]["id"], each["attempt"], each["hint"]) for each in read_jsonl(path)]
        for path in (STORED / "run-2/episodes.jsonl", "old/episodes.jsonl")
    )
    # Two of Mem0's entries are equally near a task here, and rounding picks between them.
    assert [each for each in after if each[0] != "mem0"] == [each for each in before if each[0] != "mem0"]
    assert len({memory for memory, *_, hint in before if hint}) > 10
    for stored in (STORED / "run-2/memories").iterdir():
        added = {"sees_frames": False, "triggered": []} if stored.name == "peam" else None
        assert state(Path("old/memories", stored.name)) == (state(stored) | added if added else state(stored))
    assert not any("fit_episodes" in row for row in json.loads(Path("old/results.json").read_text())["results"])


def test_what_the_second_release_learned_online_opens():
    shutil.copytree(STORED / "run-2", "old", ignore=shutil.ignore_patterns("memories", "learned"))
    run_training(
        config(*SECOND_RUN, "memories=[consolidating,memory_tool]", f"compare.fitted={STORED / 'run-2/learned'}")
    )
    for name in ("consolidating", "memory_tool"):
        assert state(Path("old/memories", name)) == state(STORED / "run-2/learned" / name)


def test_the_second_releases_checkpoint_goes_on():
    shutil.copytree(STORED / "run-2", "old")
    shutil.rmtree("old/guide")
    options = Path("old/config.yaml")
    options.write_text(options.read_text().replace("\n  steps: 2\n", "\n  steps: 3\n"))
    run_training(config(*SECOND_RUN, "memories=[]", "algo.steps=3"))
    before, after = (read_jsonl(Path(run, "metrics.jsonl")) for run in (STORED / "run-2", "old"))
    assert after[: len(before)] == before
    assert [(row["stage"], row["step"]) for row in after[len(before) :]] == [("reinforce", 3), ("validation", 3)]
    assert load_file("old/checkpoints/step-000003/trainer.safetensors")["optimizer/0/step"] == 3


def test_the_third_releases_run_opens_and_resumes_to_the_weights_that_it_reached(monkeypatch):
    # That release replayed hints cut short, as if they were whole. All else must be as it was.
    encode = PromptFormat.encode_hint
    monkeypatch.setattr(PromptFormat, "encode_hint", lambda *a: [*encode(*a)[:32], a[1].eos_token_id])
    monkeypatch.setattr(reinforce, "teachable", lambda prompt, tokenizer, bank: bank)
    shutil.copytree(STORED / "run-3", "old")
    run_training(config(*THIRD_RUN))
    assert Path("old/results.json").read_text() == (STORED / "run-3/results.json").read_text()

    for name in ("guide", "memories", "checkpoints/step-000004"):
        shutil.rmtree(Path("old", name))
    Path("old/results.json").unlink()
    run_training(config(*THIRD_RUN))
    last = "checkpoints/step-000004/trainer.safetensors"
    reached = {name: each for name, each in load_file(f"old/{last}").items() if not name.startswith("score_scale/")}
    torch.testing.assert_close(reached, load_file(STORED / "run-3" / last), atol=2e-3, rtol=1e-2)
    assert read_jsonl("old/episodes.jsonl") == read_jsonl(STORED / "run-3/episodes.jsonl")
