"""What has been released keeps working, and what it stored keeps opening."""

import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from conftest import need_module
from helpers import config, read_jsonl
from safetensors.torch import load_file

from mempi.utils.imports import locate
from mempi_train.launching import run_training

STORED = Path(__file__).parent / "stored"
SECOND_RUN = ["experiment=smoke", "guide.lora.rank=1", "max_tasks.test=2", "output_dir=old"]
THIRD_RUN = [
    *SECOND_RUN,
    *("algo=ppo", "algo.steps=4", "algo.save_every=1", "algo.validate_every=2", "checkpoints.keep=3"),
    "memories=[none,retrieval,peam,distilled,mempi]",
]
ONLINE = "compare.online=[consolidating,memory_tool]"


def assert_saved_whole(saved, stored):
    """A memory that was loaded and saved again has all that it had. Its state may have gained fields."""
    after, before = (json.loads((folder / "memory.json").read_text())["state"] for folder in (saved, stored))
    assert after == (after | before if isinstance(before, dict) else before)


def test_the_import_paths_that_the_docs_show_and_every_built_in_target_exist():
    documented = ["mempi.objective.advantages", "mempi.objective.rewards", "mempi.errors", "mempi_configs.schema"]
    texts = [path.read_text() for path in Path(str(files("mempi_configs"))).rglob("*.yaml")]
    targets = {name for text in texts for name in re.findall(r"_target_: (mempi[\w.]+)", text)}
    assert len(targets) > 50 and all(locate("_target_", name) for name in [*documented, *targets])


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
        assert_saved_whole(Path("old/memories", stored.name), stored)
    assert not any("fit_episodes" in row for row in json.loads(Path("old/results.json").read_text())["results"])


def test_what_the_second_release_learned_online_opens():
    shutil.copytree(STORED / "run-2", "old", ignore=shutil.ignore_patterns("memories", "learned"))
    run_training(
        config(*SECOND_RUN, "memories=[consolidating,memory_tool]", f"compare.fitted={STORED / 'run-2/learned'}")
    )
    for name in ("consolidating", "memory_tool"):
        assert_saved_whole(Path("old/memories", name), STORED / "run-2/learned" / name)


@pytest.mark.parametrize(("on_policy", "least_updates"), [(False, 2), (True, 3)])
def test_the_second_releases_checkpoint_goes_on(on_policy, least_updates, caplog):
    shutil.copytree(STORED / "run-2", "old")
    shutil.rmtree("old/guide")
    options = Path("old/config.yaml")
    options.write_text(options.read_text().replace("\n  steps: 2\n", "\n  steps: 3\n"))
    run_training(config(*SECOND_RUN, "memories=[]", "algo.steps=3", f"algo.on_policy={on_policy}"))
    assert "goes on under today's learner" in caplog.text
    before, after = (read_jsonl(Path(run, "metrics.jsonl")) for run in (STORED / "run-2", "old"))
    assert after[: len(before)] == before
    assert [(row["stage"], row["step"]) for row in after[len(before) :]] == [("reinforce", 3), ("validation", 3)]
    assert load_file("old/checkpoints/step-000003/trainer.safetensors")["optimizer/0/step"] >= least_updates


def test_the_third_releases_ppo_run_opens_and_goes_on():
    shutil.copytree(STORED / "run-3", "old")
    run_training(config(*THIRD_RUN))
    assert Path("old/results.json").read_text() == (STORED / "run-3/results.json").read_text()

    for name in ("guide", "memories", "checkpoints/step-000004"):
        shutil.rmtree(Path("old", name))
    Path("old/results.json").unlink()
    run_training(config(*THIRD_RUN))
    last = "checkpoints/step-000004/trainer.safetensors"
    reached, stored = load_file(f"old/{last}"), load_file(STORED / "run-3" / last)
    assert reached["optimizer/0/step"] == stored["optimizer/0/step"] == 4
    trained = [line for line in read_jsonl("old/metrics.jsonl") if line["stage"] == "reinforce"]
    before = [line for line in read_jsonl(STORED / "run-3/metrics.jsonl") if line["stage"] == "reinforce"]
    assert trained[:3] == before[:3] and len(trained) == 4
