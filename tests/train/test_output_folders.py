"""The commands replace or remove only what mempi wrote, and lose none of its finished work."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import create_autospec

import pytest
from helpers import DOORS, Parrot, config, shake, tiny_guide
from huggingface_hub import HfApi

from mempi import Guide, MempiError
from mempi.runtime.run_folder import TRAINING_FILES, run_files
from mempi_eval import evaluate
from mempi_eval.pipeline import run_merge
from mempi_train import train
from mempi_train.commands import export

STORED = Path(__file__).parents[1] / "stored"
SMALL = ["experiment=smoke", *DOORS, "memories=[none,mempi]", "algo.steps=1", "guide.lora.rank=1", "distill.epochs=1"]
SMALL += ["agent._target_=helpers.Parrot"]
UNTRAINED = ["distill.enabled=false", "algo.imitation_weight=0"]


def trained(*overrides):
    return train(output_dir="out", overrides=[*SMALL, *UNTRAINED, *overrides])


def evaluated(*overrides):
    return evaluate(output_dir="out", overrides=[*DOORS, "memories=[none]", "tokenizer=tiny", *overrides])


def exported(*overrides):
    export.export(config("checkpoint=mine", "output_dir=out", *overrides, name="export"))


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")


def contents(folder="out"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def unpaid(monkeypatch):
    monkeypatch.setattr(Parrot, "act", lambda *_: pytest.fail("an episode was played"))


@pytest.mark.parametrize("fresh", ["false", "true"])
@pytest.mark.parametrize("name", ["trajectories.jsonl", "report.html", "metrics.jsonl", "checkpoints/step-1", ".lock"])
def test_training_refuses_a_name_that_the_user_has_taken(name, fresh, unpaid):
    put(f"out/{name}")
    with pytest.raises(MempiError, match=rf"holds {name.split('/')[0]}, which mempi did not write"):
        trained(f"fresh={fresh}")
    assert contents() == {f"out/{name}": b"mine"}


def test_logs_survive_in_the_output_folder():
    messages = [{"role": "user", "content": "Rebook me."}, {"role": "assistant", "content": "Rebook."}]
    Path("out").mkdir()
    Path("out/trajectories.jsonl").write_text(json.dumps({"messages": messages, "reward": 1}))
    before = contents()
    with pytest.raises(MempiError, match=r"trajectories\.jsonl"):
        trained("logs=out/trajectories.jsonl", "stop_after=bank")
    assert contents() == before


def test_an_evaluation_and_a_merge_refuse_too(unpaid):
    put("out/table.csv")
    with pytest.raises(MempiError, match=r"table\.csv"):
        evaluated()
    with pytest.raises(MempiError, match=r"table\.csv"):
        run_merge(config(f"merge=[{STORED / 'run-3'}]", "output_dir=out", name="eval"))
    assert contents() == {"out/table.csv": b"mine"}


def test_the_users_other_files_stay_and_do_not_count_as_work():
    mine = ["out/notes.txt", "out/.env.2024.old", "out/stages/plan.txt", "out/wandb/debug.log"]
    put(*mine)
    trained("pilot=true", "seed=1")
    trained()
    assert {path.name for path in Path("out").iterdir()} - {*run_files(Path("out")).names()} == {
        *(".mempi.json", ".lock", "notes.txt", ".env.2024.old", "stages", "wandb")
    }
    trained("fresh=true")
    assert [Path(name).read_text() for name in mine] == ["mine"] * len(mine)


def test_what_the_user_adds_or_edits_later_is_theirs():
    trained("memories=[]")
    put("out/report.html", "out/guide/README.md")
    with pytest.raises(MempiError, match=r"report\.html"):
        trained()
    Path("out/report.html").unlink()
    trained()
    put("out/table.tex")
    with pytest.raises(MempiError, match=r"table\.tex"):
        trained()
    assert Path("out/guide/README.md").read_text() == Path("out/table.tex").read_text() == "mine"


def test_a_command_that_does_less_leaves_a_finished_run_as_it_is():
    Path("hints.csv").write_text("task,hint\n0 locked,x\n")
    trained("bank=hints.csv")
    kept = ["results.json", "report.html", "config.yaml", "timing.json", "guide/README.md", "guide/guide.json"]
    before = [Path("out", name).read_bytes() for name in kept]
    for less in (["memories=[]"], ["pilot=true", "algo.steps=3"], ["stop_after=bank", "algo.steps=3"], []):
        trained("bank=hints.csv", *less)
        after = [Path("out", name).read_bytes() for name in kept]
        assert after[:2] + after[3:] == before[:2] + before[3:], less
    assert after == before and not Path("out/earlier").exists()


@pytest.mark.parametrize(("command", "change"), [(trained, "memories=[none]"), (evaluated, "split=validation")])
def test_a_table_that_is_replaced_is_kept(command, change):
    command()
    before = Path("out/results.json").read_text()
    command(change)
    assert Path("out/earlier/1/results.json").read_text() == before != Path("out/results.json").read_text()


def test_a_table_is_not_reused_for_another_guide():
    trained()
    shutil.rmtree("out/guide")
    trained("memories=[]")
    assert not Path("out/results.json").exists() and "| mempi" not in Path("out/guide/README.md").read_text()


@pytest.mark.parametrize("run", ["run-1", "run-2", "run-3"])
def test_the_folders_of_earlier_releases_are_mempis(run):
    assert not run_files(STORED / run).others_among(TRAINING_FILES)


@pytest.mark.parametrize("by_earlier_release", [False, True])
def test_a_second_export_replaces_the_guide_alone(by_earlier_release, monkeypatch):
    guide = shake(tiny_guide())
    guide.save_pretrained("mine")
    if by_earlier_release:
        shutil.copytree(STORED / "run-3/guide", "out")
    else:
        exported()
    mine = ["out/.git/HEAD", "out/Dockerfile", "out/feedback/feedback.db"]
    put(*mine)
    monkeypatch.setattr(export, "HfApi", hub := create_autospec(HfApi))
    exported("merge=true", "push_to=me/guide")
    assert [Path(name).read_text() for name in mine] == ["mine"] * len(mine)
    assert (
        not list(Path("out").glob("adapter*"))
        and Guide.from_pretrained("out").advise("a").text == guide.advise("a").text
    )
    pushed = set(hub.return_value.upload_folder.call_args.kwargs["allow_patterns"])
    assert pushed == {path.name for path in Path("out").iterdir()} - {".git", "Dockerfile", "feedback"}


def test_an_edited_card_is_neither_exported_over_nor_saved_over():
    guide = tiny_guide()
    guide.save_pretrained("mine")
    exported()
    put("out/README.md")
    with pytest.raises(MempiError, match=r"README\.md"):
        exported()
    guide.save_pretrained("out")
    assert Path("out/README.md").read_text() == "mine"


def test_weights_are_as_readable_as_any_new_file():
    tiny_guide().save_pretrained("mine")
    exported("merge=true")
    put("new")
    assert {path.stat().st_mode for path in [*Path("out").iterdir(), *Path("mine").iterdir()]} == {
        Path("new").stat().st_mode
    }


def test_a_folder_named_tiny_is_not_the_tiny_model():
    Path("tiny").mkdir()
    assert trained("memories=[]").guide.advise("a")


@pytest.mark.parametrize("fault", ["guide.model=weightless", "guide.lora.modules=[nowhere]"])
def test_a_guide_that_cannot_load_is_found_before_collection(fault, unpaid):
    tiny_guide(lora=False).save_pretrained("weightless")
    Path("weightless/model.safetensors").unlink()
    with pytest.raises(MempiError, match="cannot"):
        train(output_dir="out", overrides=[*SMALL, fault])


def test_a_fresh_run_does_not_answer_from_the_agents_cache(endpoint):
    agent = [*endpoint.options, "agent.deterministic=true", "agent.cache=replies.db", "rollout.max_steps=1"]
    options = [*agent, "max_tasks.test=2", "tokenizer=tiny", "memories=[none]"]
    training = [*options, "guide=tiny", *UNTRAINED, "algo.steps=0"]

    def actions(command, folder, *overrides):
        command(output_dir=folder, overrides=overrides)
        return Path(folder, "episodes.jsonl").read_text()

    actions(evaluate, "first", *options)
    with closing(sqlite3.connect("replies.db")) as cache, cache:
        cache.execute("UPDATE replies_v1 SET reply = json_set(reply, '$.text', 'stale')")
    assert "stale" in actions(evaluate, "second", *options)
    assert "stale" not in actions(evaluate, "third", *options, "fresh=true")
    train(output_dir="out", overrides=[*training, "fresh=true", "memories=[]"])
    assert "stale" not in actions(train, "out", *training)


def test_a_dry_run_finds_a_clash(capsys):
    put("out/report.html")
    with pytest.raises(MempiError, match="not ready: output_dir"):
        trained("dry_run=true")
    assert "holds report.html" in capsys.readouterr().out


def test_a_run_takes_only_the_guide_from_a_checkpoints_folder():
    tiny_guide().save_pretrained("mine")
    put("mine/feedback/feedback.db")
    trained("guide.checkpoint=mine", "algo.steps=0", "memories=[]")
    assert Guide.from_pretrained("out/distilled") and not Path("out/distilled/feedback").exists()


def test_hints_from_elsewhere_are_not_trained_on_errands_unasked():
    Path("hints.csv").write_text("task,hint\nRebook me.,Ask for the date.\n")
    trained("algo.steps=0", "memories=[]")
    tiny = ["guide=tiny", "agent=tiny", "algo.steps=0", "memories=[]", "distill.epochs=1"]
    for source in ("bank=hints.csv", "guide.checkpoint=out"):
        with pytest.raises(MempiError, match="give env=errands"):
            train(output_dir="next", overrides=[*tiny, source])
    train(output_dir="next", overrides=[*tiny, "bank=hints.csv", "env=errands"])
    assert train(output_dir="next", overrides=[*tiny, "bank=hints.csv"]).guide  # as a run of an earlier release
