"""Each baseline's defining behaviour, in a world where plain retrieval lacks it."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import need_module
from helpers import DEVICE, Doors, Parrot, Scripted, shake, tiny_guide

from mempi import Context, Episode, MempiError, Step, Task
from mempi.guide.prompt import PromptFormat
from mempi.memory.controls import Prompted, RandomGate, Retry, Shuffled
from mempi.memory.gated import GatedRetrieval
from mempi.memory.guided import GuideMemory
from mempi.memory.llm_hints import usable
from mempi.memory.mem0.memory import Mem0
from mempi.memory.memory_r1.choice_grpo import Answer
from mempi.memory.memory_r1.forms import can_write
from mempi.memory.memory_r1.memory import MemoryR1
from mempi.memory.memrl import MemRL
from mempi.memory.parammem import diversity
from mempi.memory.parammem.agent import ParamAgent
from mempi.memory.parammem.module import ParamMem
from mempi.memory.parammem.prefix import PrefixGuide
from mempi.memory.reflexion import Reflexion
from mempi.memory.retrieval import Retrieval
from mempi.rollout.attempts import Budget
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Entry

WORDS = {"embedding_model": "tiny"}
PASSWORDS = [Entry(f"{number} locked", "", "x", f"{number} locked") for number in range(8)]


def context(goal, **more):
    return Context(Task(goal, goal), "", **more)


def hints(memory, *goals):
    return [each.text for each in memory.advise(list(map(context, goals)))]


def training_rollouts(attempts=1, agent=None):
    return TrainingRollouts(gym_scheduler(Doors(), agent or Parrot()), Budget(attempts))


def fitted(memory, bank=PASSWORDS, **how):
    memory.fit(bank, training_rollouts(**how))
    return memory


def episode(goal, action, won):
    steps = (Step(action, "It opens." if won else "It stays shut.", float(won)),)
    return Episode(Task(goal, goal), "", steps, "success" if won else "failure", float(won), looks_solved=won)


def successes(memory, **how):
    return [each.success for each in training_rollouts(**how)(memory, "validation")]


def test_retry_gives_no_hint_and_finds_the_temperature_that_helps():
    class Warm(Parrot):
        def act(self, turns):
            return ["x" if turn.temperature > 1 else "" for turn in turns]

    retry = fitted(Retry([0.5, 2.0]), attempts=2, agent=Warm())
    assert hints(retry, "8 locked") == [None] and retry.retry_temperature == 2.0
    assert successes(retry, attempts=2, agent=Warm()) == [True, True] != successes(retry, agent=Warm())


def test_prompted_asks_its_model_and_drops_an_echo():
    llm = Scripted(lambda prompt: "Say x." if "locked" in prompt else prompt)
    memory = Prompted(llm, "Help with {task}")
    assert hints(memory, "locked", "open") == ["Say x.", None]
    assert (memory.tally.outputs, memory.tally.unusable) == (2, 1)


@pytest.mark.parametrize("text", ["", " ...", "go go go go go go go go go", "a \ufffd b", "The task is this"])
def test_what_is_unusable(text):
    assert not usable(text, "The task is this: find it.") and usable("Look in the shed.", "The task is this")


@pytest.fixture
def goals():
    guide = shake(tiny_guide(), 0.2)
    goals = [f"task {random.Random(number).random()}" for number in range(24)]
    guide.threshold = float(
        np.median([each.speak_probability for each in guide.advise_batch([(g, "") for g in goals])])
    )
    guide.save_pretrained("guide")
    return goals


def test_shuffled_keeps_the_timing_and_swaps_the_hints(goals):
    own, swapped = hints(GuideMemory("guide"), *goals), hints(Shuffled(path="guide"), *goals)
    assert list(map(bool, own)) == list(map(bool, swapped)) and sorted(own, key=str) == sorted(swapped, key=str)
    assert sum(a != b for a, b in zip(own, swapped, strict=True)) >= 10


def test_random_gate_keeps_the_rate_and_the_hints(goals):
    own, forced = hints(GuideMemory("guide"), *goals), hints(GuideMemory("guide", always_speak=True), *goals)
    gated = hints(RandomGate(path="guide"), *goals)
    assert sum(map(bool, gated)) == sum(map(bool, own)) and list(map(bool, gated)) != list(map(bool, own))
    assert all(hint in (None, its) for hint, its in zip(gated, forced, strict=True))
    assert RandomGate(path="guide").advise([]) == []


def test_the_gate_learns_where_retrieval_harms():
    assert hints(fitted(Retrieval()), "9 locked", "9 open") == ["x", "x"]
    assert hints(fitted(GatedRetrieval(penalty=0.1, **WORDS)), "9 locked", "9 open") == ["x", None]


def test_memrl_comes_to_prefer_the_less_similar_entry_that_pays():
    bank = [Entry("the red door", "", "wrong"), Entry("the red gate", "", "x"), Entry("red", "", "other")]
    memory = fitted(MemRL(Scripted(lambda _: ""), k=1, epochs=0, utility_weight=0.6, **WORDS), bank)
    given = []
    for _ in range(4):
        given += hints(memory, "the red door")
        memory.observe(replace(episode("the red door", "", given[-1] == "x"), steps=()))
    assert given == ["wrong", "x", "x", "x"]
    assert memory.utilities[:2] == pytest.approx([0.35, 1 - 0.5 * 0.7**3])


def test_memrl_writes_back_failures_as_reflections_and_is_silent_when_nothing_is_near():
    memory = fitted(MemRL(Scripted(lambda _: "Knock first."), epochs=0, **WORDS))
    assert hints(memory, "a new hatch") == [None]
    memory.observe(episode("a new hatch", "push", False))
    assert hints(memory, "a new hatch") == ["Knock first."]


def r1(**options):
    return MemoryR1("tiny", candidates=2, tasks_per_step=8, learning_rate=5e-3, **WORDS, **options)


def test_memory_r1_trains_both_policies():
    class Unfussy(Parrot):
        def act(self, turns):
            return [turn.hint or "" if "locked" in turn.task.goal else "" for turn in turns]

    bank = [Entry("locked", "", "y"), Entry("a locked door", "", "x"), Entry("a locked gate or door", "", "z")]
    assert hints(fitted(Retrieval("embedding", **WORDS), bank), "9 locked") == ["y"]
    memory = fitted(r1(steps=12, managed=False), bank, agent=Unfussy())
    assert hints(memory, "9 locked") == ["x"]
    selector, manager = (
        torch.cat([weight.flatten() for name, weight in memory.policies.weights[role].items() if "lora_B" in name])
        for role in ("selector", "manager")
    )
    assert selector.any() and manager.any() and not torch.equal(selector, manager)
    memory.close()
    assert hints(memory, "9 locked") == ["x"]


@pytest.mark.parametrize(("operation", "left"), [("A", ["old", "new"]), ("U", ["old new"]), ("D", []), ("N", ["old"])])
def test_the_managers_operations(operation, left, monkeypatch):
    old, new = Entry("a door", "", "old"), Entry("a door", "", "new")
    memory = r1()
    monkeypatch.setattr(memory, "_choose", lambda role, questions: [Answer(operation)] * len(questions))
    memory.store.fill([Entry("other", "", "kept"), old])
    memory.manage([new])
    assert [entry.hint for entry in memory.store.entries] == ["kept", *left]


@pytest.mark.variant
def test_memory_r1_learns_to_write_a_hint_that_no_entry_holds():
    class Lenient(Parrot):
        def act(self, turns):
            return ["x" * ("locked" in turn.task.goal and (turn.hint or "").isupper()) for turn in turns]

    bank = [Entry("locked", "", "y"), Entry("a locked door", "", "z")]
    memory = r1(writes=True, max_tokens=1, steps=10, group_size=16, managed=False)
    memory.store.fill(bank)
    assert successes(memory, agent=Lenient()) == [False, True]
    assert successes(fitted(memory, bank, agent=Lenient()), agent=Lenient()) == [True, True]
    assert memory.caveat is None


def test_the_manager_writes_each_update_from_the_entry_as_it_then_is(monkeypatch):
    def rewrite(role, questions):
        said = [re.findall(r"Hint: (\w+)", question.text) for question in questions]
        return [Answer("U", "\ufffd" if new == "junk" else f"{old}_{new}. And th", (1,), True) for old, new in said]

    memory = r1(writes=True)
    monkeypatch.setattr(memory, "_choose", rewrite)
    memory.store.fill([Entry("other", "", "kept"), Entry("a door", "", "old")])
    memory.manage([Entry("a door", "", hint) for hint in ("first", "junk", "second")])
    assert [entry.hint for entry in memory.store.entries] == ["kept", "old_first_second."]


def test_a_large_model_writes_and_a_stored_memory_keeps_its_form(monkeypatch):
    assert can_write("Qwen/Qwen2.5-7B-Instruct") and "one-token" in r1().caveat
    r1().save(Path("chooses"))
    monkeypatch.setattr("mempi.memory.memory_r1.forms.LEAST_WEIGHTS_TO_WRITE", 1000)
    memory = r1()
    assert memory.form.writes
    memory.load(Path("chooses"))
    assert not memory.form.writes
    with pytest.raises(MempiError, match="was fitted with writes=false"):
        r1(writes=True).load(Path("chooses"))


def test_mem0_recalls_extracted_facts_and_counts_bad_extractions():
    need_module("mem0")
    replies = iter([json.dumps({"memory": [{"text": "A locked door takes x"}]}), "Sure! Here you go"])
    memory = Mem0(Scripted(lambda _: next(replies)), infer=True, k=1, **WORDS)
    fitted(memory, [PASSWORDS[0], Entry("a hatch", "", "pull")])
    assert hints(memory, "locked door", "a hatch") == ["A locked door takes x", "pull"]
    assert (memory.tally.outputs, memory.tally.unusable, memory.caveat) == (2, 1, None)
    fitted(Mem0(None, **WORDS)).save(Path("plain"))
    memory.load(Path("plain"))
    assert "without Mem0's fact extraction" in memory.caveat
    from mem0.memory import telemetry

    assert not telemetry.MEM0_TELEMETRY


def test_mem0_with_the_short_prompt_asks_a_local_model_about_the_new_exchange_alone():
    need_module("mem0")
    asked = []

    def extract(prompt):
        asked.append(prompt)
        return json.dumps({"memory": [{"text": f"fact {len(asked)} of a hatch"}]})

    memory = Mem0(Scripted(extract), short_prompt=True, k=2, **WORDS)
    fitted(memory, [Entry("a hatch", "", "pull"), Entry("a red hatch", "It is shut.", "push")])
    assert memory.caveat is None
    assert "fact 1" in hints(memory, "a hatch")[0]
    assert asked[1] == "Task: a red hatch\nIt is shut.\nLearned: push"
    assert "pull" not in asked[1]


def test_reflexion_speaks_only_after_a_failure_and_from_it():
    llm = Scripted(lambda prompt: "x" if "1.  ->" in prompt else "y")
    memory = Reflexion(llm)
    assert successes(memory) == [False, True] and not llm.prompts
    assert successes(memory, attempts=2) == [True, True] and len(llm.prompts) == 1


def test_a_reflection_sees_the_end_of_a_long_answer():
    llm = Scripted(lambda _: "Check it.")
    Reflexion(llm).advise([context("a", attempt=1, earlier=(episode("a", "step\n" * 2000 + "so 42", False),))])
    assert "step\nso 42" in llm.prompts[0] and len(llm.prompts[0]) < 4000


def module(**options):
    return ParamMem("tiny", **{"max_tokens": 4, "epochs": 40, "learning_rate": 1e-2, **WORDS, **options})


@pytest.mark.parametrize("adapter", ["lora", "prefix"])
def test_parammem_writes_from_its_weights(adapter):
    memory = fitted(module(adapter=adapter, first_temperature=0))
    memory.examples.fill([])
    assert hints(memory, "9 locked") == ["x"]


def test_the_prefix_gives_what_peft_gives():
    guide = shake(PrefixGuide.start("tiny", PromptFormat(), 4, True, DEVICE, "float32"), 0.1)
    prompt, hint = [5, 6, 7], [8, 9]
    ids = torch.tensor([prompt + hint], device=DEVICE)
    logits = guide.backbone(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    stock = logits[0, 2:4].log_softmax(-1)[[0, 1], hint]
    guide.save_pretrained("prefix")
    for each in (guide, PrefixGuide.from_pretrained("prefix")):
        assert torch.allclose(each.score([(prompt, hint), ([3], [4])]).log_probs[:2], stock, atol=1e-5)
    (sample,) = guide.write(guide.prefill([[1], prompt]), [1])
    assert guide.score([(prompt, sample.ids)]).log_probs.tolist() == pytest.approx(sample.log_probs, abs=1e-4)


def test_parammem_varies_with_temperature_and_measures_it():
    contexts, played = [context("a"), context("b")], [episode("a", "", True), episode("b", "", False)]
    cold, hot = (
        fitted(module(epochs=1, later_temperature=heat, diversity_tasks=2)).measure(contexts, played) for heat in (0, 2)
    )
    assert cold["diversity_distance"] == pytest.approx(0, abs=1e-6) and cold["diversity_entropy"] == 0
    assert hot["diversity_distance"] > 0.5 and hot["diversity_entropy"] > 1


def test_the_diversity_measures():
    found = diversity.spread(np.array([[1.0, 0], [1, 0], [0, 1], [0, 1]]))
    assert found == pytest.approx({"distance": 4 / 6, "entropy": np.log(2)})


def test_parammem_teaches_itself_and_takes_updates():
    wrong = [replace(entry, hint="y") for entry in PASSWORDS[:2]]
    options = {"first_temperature": 0, "update_epochs": 80, "teaching_samples": 1}
    memory = fitted(module(llm=Scripted(lambda _: "x"), teaching_rounds=[0, 1], **options), wrong)
    assert [each["success"] for each in memory.tried] == [0, 0.5] and hints(memory, "9 locked") == ["x"]
    memory.update([Entry("hatch", "", "z")] * 2 + [Entry("a hatch", "", "z")])
    assert hints(memory, "hatch", "9 locked") == ["z", "x"]


def test_parammem_keeps_the_hints_that_wait_for_an_update():
    memory = fitted(module(epochs=1, update_every=4))
    memory.observe(episode("hatch", "z", True))
    memory.save(Path("saved"))
    loaded = module(epochs=1, update_every=4)
    loaded.load(Path("saved"))
    loaded.observe(episode("gate", "z", True))
    hints(loaded, "9 locked")
    assert [entry.task for entry in loaded.examples.entries[-4:]] == ["hatch", "hatch", "gate", "gate"]  # two kinds


def test_parammem_can_be_given_fewer_examples():
    assert len(fitted(module(epochs=1, examples=3)).examples.entries) == 3


@pytest.mark.parametrize(("similar", "later"), [(0, "x Think."), (1, "x Think. near")])
def test_paramagent_joins_its_memories(similar, later):
    inner = module(first_temperature=0, later_temperature=0)
    agent = fitted(ParamAgent(inner, similar, llm=Scripted(lambda _: "Think."), **WORDS))
    agent.solved.add([Entry("9 locked", "", "near")])
    again = context("9 locked", attempt=1, earlier=(episode("9 locked", "", False),))
    assert (hints(agent, "9 locked"), agent.advise([again])[0].text) == (["x"], later)


MAKERS = {
    "retrieval": lambda: Retrieval(k=[1, 2]),
    "gated": lambda: GatedRetrieval(**WORDS),
    "memrl": lambda: MemRL(Scripted(lambda _: "Hm."), min_similarity=0.1, **WORDS),
    "memory_r1": lambda: r1(steps=2),
    "memory_r1 that writes": lambda: r1(steps=1, group_size=2, writes=True, max_tokens=2),
    "mem0": lambda: need_module("mem0") or Mem0(None, **WORDS),
    "lora": lambda: module(epochs=2),
    "prefix": lambda: module(epochs=2, adapter="prefix"),
    "paramagent": lambda: ParamAgent(module(epochs=2), 1, llm=Scripted(lambda _: "Hm."), **WORDS),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_saved_memory_gives_the_same_advice(make):
    first, second = fitted(make(), [*PASSWORDS, Entry("9 open gate", "", "y")]), make()
    first.save(Path("saved"))
    second.load(Path("saved"))
    asked = [context("3 locked"), context("9 open")]
    assert [each.text for each in first.advise(asked)] == [each.text for each in second.advise(asked)]
    assert first.settings == second.settings
    assert {path.suffix for path in Path("saved").rglob("*.*")} <= {".json", ".jsonl", ".safetensors"}


def test_another_kind_or_a_damaged_memory_is_refused():
    fitted(MAKERS["memrl"]()).save(Path("saved"))
    with pytest.raises(MempiError, match="holds a MemRL, not a Retrieval"):
        Retrieval().load(Path("saved"))
    Path("saved/entries.jsonl").write_text("")
    with pytest.raises(MempiError, match="missing or wrong field"):
        MAKERS["memrl"]().load(Path("saved"))
