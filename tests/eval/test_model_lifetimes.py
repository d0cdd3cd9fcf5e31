"""A run holds one base model at a time, and a memory that has closed holds none."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
from helpers import DOORS, config, evaluated, tiny_guide

from mempi import BaseMemory, Guidance
from mempi.llm.local_model import LocalModel
from mempi.models import loading
from mempi_eval import comparison
from mempi_train.launching import run_training

LOCAL_LLM = ("llm=local", "llm.name=tiny")
ASKED = [[{"role": "user", "content": "Hello."}]]


class Census:
    """Weak references to the weights of each tiny model that is loaded."""

    def __init__(self):
        self.weights = []
        self.most = 0
        self.after = {}  # by memory, in playing order: the numbers of the models that were alive once it had closed

    def note(self, model):
        self.weights.append([weakref.ref(weight) for weight in model.parameters()])
        self.most = max(self.most, len(self.alive))
        return model

    @property
    def alive(self):
        return tuple(n for n, weights in enumerate(self.weights) if any(each() is not None for each in weights))


@pytest.fixture
def census(monkeypatch):
    found, make, result = Census(), loading.tiny_model, comparison._result

    def counted_result(evaluator, name, *others):
        played = result(evaluator, name, *others)
        found.after[name] = found.alive
        return played

    monkeypatch.setattr(loading, "tiny_model", lambda: found.note(make()))
    monkeypatch.setattr(comparison, "_result", counted_result)
    gc.disable()  # or a collection that happens to come in time would hide a model in a cycle
    yield found
    gc.enable()


@pytest.mark.draws
def test_smoke_compares_every_memory_beside_the_agents_model_alone(census):
    settings = config("experiment=smoke", "output_dir=run")
    run_training(settings)
    results = json.loads(Path("run/results.json").read_text())
    left_out = [name for name in settings.memory if any(f"memory.{name}:" in note for note in results["notes"])]
    assert [row["memory"] for row in results["results"]] == [name for name in settings.memory if name not in left_out]
    assert set(left_out) <= {"mem0"} and len(settings.memory) >= 19
    assert "Stage 2: validation" in Path("run/report.html").read_text()
    assert "prompted wrote was unusable" in " ".join(results["notes"])

    assert list(census.after)[:6] == ["mempi", "distilled", "shuffled", "random_gate", "mempi_forced", "mempi_retry"]
    (survivors,) = set(census.after.values())  # always the same: the agent's model is never loaded again
    assert len(survivors) == 1 and census.most == 2


def test_a_local_llm_is_freed_by_each_memory_and_takes_turns_with_parammem(census):
    Path("bank.csv").write_text("task,hint\n0 locked,x\n")
    names = ["memrl", "memory_tool", "self_critique", "reflexion", "paramagent"]
    options = [f"memory.{name}.max_tokens=2" for name in (*names, "parammem")]
    options += ["memory_models={small:tiny,embedding:tiny}", "compare.attempts=2", "max_tasks.train=2"]
    options += ["memory.parammem={epochs:1,teaching_rounds:1,teaching_samples:1,diversity_tasks:0}"]
    options += ["memory.paramagent={window:1,retry_temperature:0}", "memory.reflexion={window:1,retry_temperature:0}"]
    assert "failed" not in evaluated(*DOORS, *LOCAL_LLM, f"memories=[{','.join(names)}]", "bank=bank.csv", *options)
    assert not any(census.after.values()) and census.most == 1, census.after


@pytest.mark.variant
@pytest.mark.parametrize(("hindsight", "models"), [("false", 1), ("true", 2)])  # hindsight runs beside the guide
def test_a_run_with_a_local_hinter_searches_and_online_memories_frees_its_models(census, hindsight, models):
    options = ["memories=[all]", "compare.online=[all]", "compare.online_batch=1", "algo.max_staleness=1"]
    options += ["distill.search=true", "hinter=llm", "hinter.model.name=tiny", "hinter.max_tokens=4"]
    options += ["memory.consolidating={every:1,epochs:1,hold_out:0}", "memory.parammem.update_every=1"]
    options += ["memory.parammem.learning_rate=[1e-3,2e-3]", f"algo.hindsight={hindsight}"]
    run_training(config("experiment=smoke", *DOORS, *LOCAL_LLM, "output_dir=run", *options))
    assert "failed" not in json.loads(Path("run/results.json").read_text())
    assert not any(census.after.values()) and census.most == models, census.after


class Careless(BaseMemory):
    """Closes nothing. With `fails`, it raises in a closure over a model, as a training step that runs out of memory."""

    def __init__(self, llm, fails=False):
        self.llm, self.fails = llm, fails

    def advise(self, contexts):
        if self.fails:
            guide = tiny_guide()

            def step():
                raise torch.OutOfMemoryError(guide.precision)

            step()
        self.llm.complete(ASKED, max_tokens=1, temperature=1.0)
        return [Guidance() for _ in contexts]


def test_neither_a_failure_nor_a_users_memory_leaves_a_model_to_the_next(census, monkeypatch):
    monkeypatch.setattr("helpers.Careless", Careless, raising=False)
    memories = "+memory.a={_target_:helpers.Careless}", "+memory.b={_target_:helpers.Careless,fails:true}"
    options = "memories=[a,b,prompted]", "memory_models.small=tiny", "memory.prompted.max_tokens=2"
    assert list(evaluated(*DOORS, *LOCAL_LLM, *memories, *options)["failed"]) == ["b"]
    assert census.most == 1 and census.after == {"a": (0,), "prompted": ()}


def test_a_closed_local_model_loads_again(census):
    model = LocalModel("tiny", prefix_cache_mib=1)
    first = model.complete(ASKED, max_tokens=4, temperature=1.0)
    model.close()
    assert not census.alive
    assert model.complete(ASKED, max_tokens=4, temperature=1.0) == first and len(census.weights) == 2
