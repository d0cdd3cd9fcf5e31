"""No reply and no episode is paid for twice."""

import json
import multiprocessing
import random
import threading
from pathlib import Path

import pytest
from conftest import variant
from endpoints import refused, said
from helpers import read_jsonl

from mempi import MempiError, RolloutResult, read_episodes
from mempi.episodes.budget import EpisodeBudget
from mempi.episodes.keys import World
from mempi.episodes.records import Work
from mempi.episodes.table import EpisodeTable
from mempi.llm.endpoint import Endpoint
from mempi.rollout.own_loop.function import FunctionRollout
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.run_folder import TRAINING_FILES, lock_folder
from mempi.types import Request, Task
from mempi.utils.seeding import derive_seed
from mempi.utils.spending import SpendingMeter
from mempi_train import train

AT_ONCE = 2
SMALL = ["experiment=smoke", "memories=[none,retrieval,mempi_forced]", "collect.tries=2", "collect.source=explore"]
SMALL += ["guide.lora.rank=1", "distill.epochs=1"]


def answer(body):
    """The same for the same request. The agent's model is called m, and the hinter's h."""
    asked = body["messages"][-1]["content"]
    if body["model"] == "h":
        return said(f"Try {derive_seed(asked) % 100}.")
    if body["model"] != "m":
        return refused(404, "no such model")
    choices = asked.partition("Admissible actions:\n")[2].splitlines() or ["look"]
    return said(f"Action: {choices[derive_seed(body['messages'], body.get('seed')) % len(choices)]}")


def options(endpoint, *more, hinter="h"):
    endpoint.answer = answer
    writer = ["hinter=openai", f"hinter.model.model={hinter}", f"hinter.model.base_url={endpoint.url}"]
    limits = [f"agent.concurrency={AT_ONCE}", f"hinter.model.concurrency={AT_ONCE}"]
    return [*SMALL, *endpoint.options, *writer, *limits, *more]


def asked(endpoint, model):
    return sum(request["model"] == model for request in endpoint.requests)


@pytest.mark.parametrize("deterministic", [False, variant(True)])
def test_ten_kills_repeat_no_more_calls_than_were_in_flight(endpoint, deterministic):
    overrides = options(endpoint, f"agent.deterministic={deterministic}", "algo.steps=3", "guide.device=cpu")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["mempi_train.launching", "openai", "transformers.models.llama.modeling_llama"])
    process = None
    moments = []
    rng = random.Random(int(deterministic))

    def run(folder):
        nonlocal process, doomed
        process = processes.Process(target=train, kwargs={"output_dir": folder, "overrides": overrides})
        doomed = False
        process.start()
        process.join()
        return process.exitcode

    def answer_or_kill(body):
        nonlocal doomed
        if moments and len(endpoint.requests) >= moments[0] and not doomed:
            doomed = True
            moments.pop(0)
            # The delay moves some kills into the training and the saving that follow a reply.
            threading.Timer(rng.choice([0, 0, 0.01, 0.03]), process.kill).start()
        return answer(body)

    doomed = False
    endpoint.answer = answer_or_kill
    endpoint.handle_error = lambda *_: None  # of the connections that a kill breaks
    assert run("whole") == 0
    needed = len(endpoint.requests)
    endpoint.requests.clear()
    moments += sorted(rng.sample(range(3, needed - 15), 10))
    statuses = [run("cut") for _ in range(11)]
    assert statuses == [-9] * 10 + [0] and needed <= len(endpoint.requests) <= needed + 10 * AT_ONCE
    for name in ("bank.jsonl", "episodes.jsonl"):
        assert read_jsonl(Path("cut", name)) == read_jsonl(Path("whole", name))
    assert not [path for path in Path("cut").rglob(".*") if path.suffix in (".draft", ".old")]
    print(f"{len(endpoint.requests)} calls for a job of {needed}")


def test_a_cap_that_is_raised_step_by_step_is_kept_and_costs_what_the_job_costs(endpoint):
    job = options(endpoint, "stop_after=bank", "max_tasks.train=24")
    train(output_dir="whole", overrides=job)
    needed = json.loads(Path("whole/usage.json").read_text())["requests"]
    sizes = []
    for requests in (int(0.8 * needed), int(0.95 * needed)):
        train(output_dir="cut", overrides=[*job, f"spending.max_tokens={110 * requests}"])
        assert json.loads(Path("cut/usage.json").read_text())["requests"] <= requests
        sizes.append(len(read_jsonl("cut/bank.jsonl")))
    train(output_dir="cut", overrides=[*job, "spending.max_tokens=null"])
    assert 0 < sizes[0] <= sizes[1] < len(read_jsonl("whole/bank.jsonl"))
    assert len(read_episodes("cut")) == len(read_episodes("whole"))
    assert read_jsonl("cut/bank.jsonl") == read_jsonl("whole/bank.jsonl")


def test_a_typo_in_the_hinters_model_is_found_first_and_another_hinter_reuses_the_episodes(endpoint):
    with pytest.raises(MempiError, match=r"hinter\.model: .*404"):
        train(output_dir="out", overrides=options(endpoint, "stop_after=bank", hinter="typo"))
    assert asked(endpoint, "m") == 0
    train(output_dir="out", overrides=options(endpoint, "stop_after=bank"))
    played = asked(endpoint, "m")
    train(
        output_dir="other", overrides=options(endpoint, "stop_after=bank", "stage_dir=out/stages", "hinter.max_steps=2")
    )
    assert played > 5 and asked(endpoint, "m") == played + 1  # the check


def test_an_interruption_inside_a_step_loses_none_of_its_episodes():
    calls = []

    def outcome(folder):
        def run(task, hint):
            calls.append(1)
            if folder == "cut" and len(calls) == 13:  # after 4 in collection, 4 in validation and 4 of a step's 6
                raise KeyboardInterrupt
            return RolloutResult(1, messages=[{"role": "assistant", "content": "x"}])

        overrides = ["experiment=smoke", "memories=[]", "env.concurrency=0"]
        train(run, [f"task {n}" for n in range(30)], output_dir=folder, overrides=overrides)

    outcome("whole")
    needed = len(calls)
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        outcome("cut")
    outcome("cut")
    assert len(calls) == needed + 1


def test_the_drafts_of_a_killed_run_are_cleared():
    for name in (".guide.123.draft", ".distilled.123.old", "mine.draft"):
        Path("out", name).mkdir(parents=True)
    with lock_folder(Path("out"), TRAINING_FILES):
        assert {path.name for path in Path("out").iterdir()} == {".lock", ".mempi.json", "distilled", "mine.draft"}


@pytest.mark.parametrize("retries", [0, 2])
def test_a_kept_reply_that_caused_a_fault_is_asked_for_again(endpoint, retries):
    def run(task, hint):
        return float(judge.reply([{"role": "user", "content": task.goal}], 8, 0.0, 0).text)

    def scheduler():
        nonlocal judge
        meter = SpendingMeter()
        judge = Endpoint("m", endpoint.url, meter=meter)
        made = Scheduler(FunctionRollout(run, tasks=tasks), retries=retries, meter=meter)
        table = EpisodeTable(Path("episodes"))
        made.ledger.keep_in(table, World(), EpisodeBudget(meter, table))
        return made

    judge = None
    tasks = [Task(str(n), f"task {n}") for n in range(8)]
    requests = [Request(task.id) for task in tasks]
    endpoint.answer = lambda _: said("no score")
    first = scheduler()
    with pytest.raises(MempiError, match="too many faults"), first.working_on(Work()):
        first.play(requests)
    endpoint.answer = lambda _: said("1")
    second = scheduler()
    with second.working_on(Work()):
        assert all(episode.success for episode in second.play(requests))
