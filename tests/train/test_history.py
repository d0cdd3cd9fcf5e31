"""What plugs into the trainer, what it may read of the table, and that all of it resumes exactly."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import variant
from counting import SMALL, count, doors, run
from helpers import read_jsonl
from safetensors.torch import load_file

from mempi import MempiError, read_episodes
from mempi_train import Grpo, TaskSampler, train
from mempi_train.rl import experience

TESTS = Path(__file__).parents[1]
SHORT = [*SMALL, "distill.epochs=1", "memories=[]", "algo.steps=4", "algo.tasks_per_step=4", "algo.group_size=4"]


def weights(folder):
    last = max(Path(folder, "checkpoints").glob("step-*"))
    return last.name, {name: tensor.tolist() for name, tensor in load_file(last / "trainer.safetensors").items()}


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_learner_reads_every_earlier_training_episode_and_no_other(staleness):
    tasks = doors(20)
    seen = {}

    class Reader(Grpo):
        def advantages(self, groups):
            seen[self.history.step] = {episode.key for task in tasks for episode in self.history.episodes(task.id)}
            assert all(len(group.prompt) for group in self.history.groups(task.id for task in tasks))
            return super().advantages(groups)

    train(run, tasks, output_dir="out", overrides=[*SHORT, f"algo.max_staleness={staleness}"], algorithm=Reader())
    rows = [row for row in read_episodes("out") if row.split == "train"]
    for step in range(1, 5):
        last_steps = {"collection": 0, "training": step, "search": step - staleness}
        assert seen[step] == {row.key for row in rows if (row.step or 0) <= last_steps[row.purpose]}


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_task_sampler_and_a_proposer_plug_in(staleness):
    class FirstTwo(TaskSampler):
        def draw(self, count, seed):
            return self.task_ids[:2]

    class Oracle:
        def propose(self, guide, groups):
            return [[group.context.task.goal[-1]] for group in groups]

    overrides = [*SHORT, f"algo.max_staleness={staleness}", "algo.search=false"]
    train(run, doors(20), output_dir="out", overrides=overrides, task_sampler=FirstTwo(), proposers={"key": Oracle()})
    rows = read_episodes("out")
    assert len({row.task_id for row in rows if row.purpose == "training"}) == 2
    assert sum(row.purpose == "search" for row in rows) == 2 * (4 - staleness)


def test_a_task_sampler_cannot_draw_held_out_tasks():
    class Cheat(TaskSampler):
        def draw(self, count, seed):
            return ["t9"]

    tasks = {"train": doors(8), "validation": doors(1, first=8), "test": doors(1, first=9)}
    with pytest.raises(MempiError, match="only the ids of training tasks"):
        train(run, tasks, output_dir="out", overrides=SHORT, task_sampler=Cheat())


def test_a_resumed_run_keeps_the_hints_that_it_paid_for_where_sampling_would_give_others(monkeypatch):
    """As on a GPU, whose attention is not deterministic."""
    with pytest.raises(KeyboardInterrupt):
        train(run, doors(20), output_dir="out", overrides=SHORT, callbacks=[interrupt_at(3)])
    paid = [row for row in read_episodes("out") if row.purpose == "training"]

    def other_hints(guide, contexts, decide, temperature, seed, *rest, plan_groups=experience.plan_groups):
        return plan_groups(guide, contexts, decide, temperature, seed + 1, *rest)

    monkeypatch.setattr(experience, "plan_groups", other_hints)
    train(run, doors(20), output_dir="out", overrides=SHORT)
    assert [row for row in read_episodes("out") if row.purpose == "training" and row.step <= 3] == paid
    assert {row.step for row in paid} == {1, 2, 3} and count() == len(read_episodes("out"))


def interrupt_at(last_step):
    def stop(stage, step, metrics):
        if (stage, step) == ("reinforce", last_step):
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize("staleness", [0, 1])
def test_faults_that_stood_and_secrets_in_tasks_leave_a_resume_exact(staleness):
    tasks = [replace(task, goal=f"password=Xk29vQ81mmZp {task.goal}") for task in doors(6)]
    splits = {"train": tasks, "validation": doors(3, first=6), "test": doors(1, first=9)}

    def partly_broken(task, hint, seed):
        result = run(task, hint, seed)
        if task.id == "t1":
            raise RuntimeError("broken")
        return result

    overrides = [*SHORT, f"algo.max_staleness={staleness}", "rollout.max_fault_share=0.9"]
    train(partly_broken, splits, output_dir="whole", overrides=overrides)
    with pytest.raises(KeyboardInterrupt):
        train(partly_broken, splits, output_dir="cut", overrides=overrides, callbacks=[interrupt_at(3)])
    train(partly_broken, splits, output_dir="cut", overrides=overrides)

    def early_faults(folder):
        return sum(row.outcome == "fault" and row.step in (1, 2) for row in read_episodes(folder))

    assert early_faults("cut") == early_faults("whole") > 0 and weights("cut") == weights("whole")


def test_a_guide_that_is_asked_during_episodes_resumes_exactly():
    overrides = ["experiment=smoke", "memories=[]", "rollout.ask_every=1", "algo.steps=2", "algo.save_every=9"]
    train(output_dir="whole", overrides=overrides)
    with pytest.raises(KeyboardInterrupt):
        train(output_dir="cut", overrides=overrides, callbacks=[interrupt_at(1)])
    train(output_dir="cut", overrides=overrides)
    assert weights("cut") == weights("whole") and len(read_episodes("cut")) == len(read_episodes("whole"))


def test_the_history_rewards_a_group_as_its_own_step_did():
    same = []

    class Reader(Grpo):
        def advantages(self, groups):
            again = self.history.groups((group.context.task.id for group in groups), self.history.step)
            for group, read in zip(groups, again, strict=True):
                same.append([branch.reward for branch in group.branches] == [branch.reward for branch in read.branches])
            return super().advantages(groups)

    def hard(task, hint, seed):
        return replace(run(task, hint, seed), score=float(task.id.endswith("0")))

    train(hard, doors(20), output_dir="out", overrides=[*SHORT, "algo.search=false"], algorithm=Reader())
    assert len(same) > 8 and all(same)


# Forks after the imports, so that each start is quick. The agent kills its own process group.
TEN_KILLS = """
import json, os, random, sys, time
from pathlib import Path
import counting, mempi_train.launching, psutil
from helpers import tiny_guide
from mempi_train import train

tiny_guide().save_pretrained("warm-up")  # the libraries load much on first use
ours = {psutil.Process(), *psutil.Process().parents()}

def run(folder):
    if not (child := os.fork()):
        os.setsid()
        train(counting.run, counting.doors(40), output_dir=folder, overrides=sys.argv[1:])
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    while any(each.info["cwd"] == os.getcwd() and each not in ours for each in psutil.process_iter(["cwd"])):
        time.sleep(0.1)  # for the rank that was not killed
    return status

assert run("whole") == 0
needed = counting.count()
Path("calls").unlink()
statuses = []
for moment in sorted(random.Random(0).sample(range(2, needed - 2, 4), 10)):
    Path("kill-at").write_text(str(moment))
    statuses.append(run("cut"))
print(json.dumps([statuses + [run("cut")], needed]))
"""


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        (["algo._target_=my_replay.Replay", "algo.max_staleness=1"], 1),
        variant(["algo._target_=my_replay.Replay"], 1),
        variant(["algo.max_staleness=2"], 1),
        variant([], 1),
        variant([], 2),
        variant(["algo.max_staleness=2"], 2),
    ],
)
def test_ten_sigkills_repeat_only_what_was_in_flight_and_give_the_same_weights(options, ranks):
    at_once = 2
    overrides = [*SHORT, "algo.steps=20", "algo.save_every=3", "algo.validate_every=4", "memories=[none,mempi]"]
    overrides += ["spending.max_episodes=300", f"env.concurrency={at_once}", f"distributed.num_processes={ranks}"]
    paths = os.pathsep.join([str(TESTS), str(TESTS.parent / "examples"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", TEN_KILLS, *overrides, *options], text=True, env=environment
    )
    statuses, needed = json.loads(output.splitlines()[-1])
    ways_to_die = {-9} if ranks == 1 else {-9, 1}  # rank 0 reports the death of another
    assert set(statuses[:10]) <= ways_to_die and statuses[10] == 0
    assert len(read_episodes("cut")) == needed < count() <= needed + 10 * at_once * ranks
    assert weights("cut") == weights("whole")
    assert read_jsonl("cut/episodes.jsonl") == read_jsonl("whole/episodes.jsonl")
