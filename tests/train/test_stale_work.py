"""Stored work is reused only while it stands, and never mixed with another world's in silence."""

import importlib
import json
import sys
from pathlib import Path

import gymnasium
import pytest
from helpers import config, shake, tiny_guide
from safetensors.torch import load_file

from mempi import MempiError
from mempi.utils.code_fingerprint import fingerprint_of
from mempi.utils.imports import locate
from mempi_configs.fingerprints import sources_of
from mempi_train import train

MINE = """
from pathlib import Path
from helpers import Doors

WORD = "x"
BONUS = 0.0

class Suite(Doors):
    def __init__(self, data_dir):
        super().__init__()

class Agent:
    deterministic = True

    def act(self, turns):
        return [WORD + Path("unseen").read_text() for _ in turns]

def reward(episode, length_share):
    return episode.success + BONUS
"""
OWN = ["env=custom", "env._target_=mine.Suite", "env.workers=0", "+env.data_dir=data", "agent=custom"]
OWN += ["agent._target_=mine.Agent", "algo.reward._target_=mine.reward"]
SMALL = ["experiment=smoke", "memories=[none]", "algo.steps=1", "guide.lora.rank=1", "distill.epochs=1"]


def save(name, text):
    """As a new process would find it."""
    Path(name).write_text(text)
    importlib.invalidate_caches()
    for module in ("mine", "parts"):
        sys.modules.pop(module, None)


@pytest.fixture(autouse=True)
def _own_files(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("data").mkdir()
    Path("data/tasks.txt").write_text("one")
    Path("unseen").write_text("")
    save("mine.py", MINE)
    yield
    save("mine.py", "")


def run(*overrides, folder="out"):
    return train(output_dir=folder, overrides=[*SMALL, *OWN, "stage_dir=stages", *overrides])


def banks():
    return len(list(Path("stages").glob("bank-*")))


@pytest.mark.parametrize(
    ("name", "text", "key", "collects_again"),
    [
        ("mine.py", MINE.replace("WORD + ", "WORD.lower() + "), "agent", True),
        ("mine.py", MINE.replace("__init__()", "__init__()\n        self.name = 'd'"), "env", True),
        ("mine.py", MINE.replace("BONUS = 0.0", "BONUS = 0.5"), r"algo\.reward", False),
        ("data/tasks.txt", "two", r"env\.data_dir", True),
    ],
    ids=["agent", "env", "reward", "data"],
)
def test_a_change_is_named_and_only_what_depends_on_it_is_made_again(name, text, key, collects_again):
    run()
    save("mine.py", f"# A comment changes nothing.\n{MINE}")
    run()
    save(name, text)
    with pytest.raises(MempiError, match=f"of {key} changed.*fresh=true"):
        run()
    run("stop_after=bank", folder="other")
    assert banks() == 1 + collects_again


def test_fresh_reuses_nothing_and_loses_nothing(caplog):
    caplog.set_level("INFO")
    assert run().results["none"]["success"] == 0.5
    Path("out/notes.txt").write_text("mine")
    Path("unseen").write_text("!")
    assert run().results["none"]["success"] == 0.5
    assert "going on from the work" in caplog.text and "files that your code opens" in caplog.text
    with pytest.raises(MempiError, match="never succeeded"):
        run("fresh=true")
    with pytest.raises(MempiError, match="never succeeded"):
        run()
    assert Path("out/earlier/1/guide").is_dir() and Path("out/notes.txt").exists() and not Path("out/guide").exists()


def test_an_option_can_be_corrected_until_it_has_shaped_something():
    run("stop_after=bank")
    run("stop_after=distill", "distill.epochs=2")
    run("distill.epochs=2", "algo.clip=0.3")
    with pytest.raises(MempiError, match=r"other settings \(algo\.clip\)"):
        run("distill.epochs=2")


def test_keep_work_compares_again():
    tasks = {"train": ["a"], "validation": ["b"], "test": ["c"]}
    options = [*SMALL, "distill.enabled=false", "algo.steps=0", "keep_work=true"]
    for test in (["c"], ["c", "d"]):
        trained = train(lambda task, hint: 1, {**tasks, "test": test}, output_dir="out", overrides=options)
        assert trained.results["none"]["tasks"] == len(test)


PARTS = """
import functools
PROMPTS = {"a": "first"}
class Client:
    style = ["plain"]
    def __init__(self, system): self.seen = []
    def tool(self, function): return function
    @staticmethod
    def ask(): return "fixed"
client = Client(system="Be brief.")
@client.tool
def lookup(): return "found"
@functools.cache
def grade(): return "strict"
def unused(): return "idle"
"""
CALLER = "def run():\n    {}\n    {p}client.seen.append(1)\n    return {p}PROMPTS, {p}grade()"


@pytest.mark.parametrize(
    "caller",
    [
        "import parts\n" + CALLER.format("", p="parts."),
        "from parts import PROMPTS, client, grade\n" + CALLER.format("", p=""),
        CALLER.format("import parts", p="parts."),
    ],
)
def test_a_fingerprint_follows_the_users_modules_and_ignores_their_state(caller):
    def fingerprint(parts):
        save("parts.py", parts)
        save("mine.py", caller)
        return fingerprint_of(locate("env.run", "mine:run"))

    before = fingerprint(PARTS)
    sys.modules["mine"].run()
    assert fingerprint_of(sys.modules["mine"].run) == before == fingerprint(f"# note\n{PARTS}")
    for word in ("first", "plain", "fixed", "brief", "found", "strict"):
        assert fingerprint(PARTS.replace(word, "other")) != before, word
    assert (fingerprint(PARTS.replace("idle", "other")) == before) == (not caller.startswith("def"))


def write_logs():
    messages = [{"role": "user", "content": "Rebook me."}, {"role": "assistant", "content": "Rebook."}]
    Path("logs.jsonl").write_text(json.dumps({"messages": messages, "reward": 1}))


def test_a_checkpoint_goes_on_training_on_logs():
    write_logs()
    mine = shake(tiny_guide())
    mine.save_pretrained("start")
    options = [*SMALL, "guide.checkpoint=start", "logs=logs.jsonl", "stop_after=distill"]
    trained = train(output_dir="out", overrides=options).guide
    before, after = (load_file(f"{each}/adapter_model.safetensors") for each in ("start", "out/distilled"))
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 0.01
    assert trained.prompt.template == mine.prompt.template


@pytest.mark.parametrize(("more", "warned"), [([], True), (["env=errands"], False)])
def test_logs_do_not_meet_the_default_environment_in_silence(more, warned, caplog):
    write_logs()
    train(output_dir="out", overrides=[*SMALL, "logs=logs.jsonl", "algo.steps=0", *more])
    assert ("with no env=" in caplog.text) == ("with no env=" in Path("out/results.json").read_text()) == warned


def test_registered_environments_linked_data_and_passed_lists_are_seen(monkeypatch):
    class Keeper:
        def __init__(self, words):
            self.words = words

    def sources(word, data):
        save("parts.py", f"import time\nBEGAN = time.time()\nclass Game:\n    def step(self): return {word!r}, BEGAN")
        Path("elsewhere/rows").write_text(data)
        return sources_of(config("env=gym", "env.id=Mine-v0", "+env.options.data=[data]"), None)

    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.envs.registration.EnvSpec("Mine-v0", "parts:Game"))
    Path("elsewhere").mkdir()
    Path("data/linked").symlink_to("../elsewhere")
    Path("elsewhere/circle").symlink_to("../data")
    assert sources("b", "1") != sources("a", "1") == sources("a", "1") != sources("a", "2")
    assert fingerprint_of(Keeper(["a"])) != fingerprint_of(Keeper(["b"]))


def test_fresh_works_each_time_and_never_moves_its_own_input():
    for _ in range(2):
        run("stop_after=bank", "fresh=true")
    assert Path("out/earlier/1/bank.jsonl").exists()
    with pytest.raises(MempiError, match="would move"):
        run("stop_after=bank", "fresh=true", "bank=out/bank.jsonl")
