"""The default learner in whole runs, with a simulated agent that uses the key which a hint names."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from counting import SMALL, doors, run
from helpers import config, read_jsonl

from mempi import Guide, Hint, MempiError, Reply, RolloutResult, read_episodes
from mempi.bank.hinters.reflecting import LlmHinter
from mempi.bank.ideas import load_given_bank
from mempi_configs.schema import GrpoConfig
from mempi_train import Grpo, Ppo, train
from mempi_train.rl import validator
from mempi_train.rl.table_learner import updates_in_step
from mempi_train.rl.task_sampler import BySuite, InDoubt

LEARNS = [*SMALL, "guide.lora.enabled=false", "memories=[]", "env.concurrency=0", "distill.learning_rate=5e-3"]
LEARNS += ["algo.learning_rate=3e-3"]
TASKS = {"train": doors(48), "validation": doors(8, first=48), "test": doors(4, first=56)}


def hints_on_test_tasks(folder="out/guide"):
    advice = Guide.from_pretrained(folder).advise_batch([(task.goal, "") for task in TASKS["test"]])
    return [guidance.text for guidance in advice]


def test_tasks_with_only_a_score_train_though_none_is_ever_solved():
    def graded(task, hint, seed):
        result = run(task, hint, seed)
        return replace(result, score=0.1 + 0.5 * result.score)

    train(graded, TASKS, output_dir="out", overrides=[*LEARNS, "spending.max_episodes=500"])
    assert not any(row.success for row in read_episodes("out"))
    assert hints_on_test_tasks() == list("abcd")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ideas.csv", "hint\n" + "\n".join("abcdefghij")),
        ("ideas.csv", "task,hint\n" + "\n".join(f",{idea}" for idea in "abcdefghij")),
        ("ideas.jsonl", "\n".join(f'{{"hint": "{idea}"}}' for idea in "abcdefghij")),
    ],
)
def test_hints_without_a_task_are_dealt_out_for_stage_one(name, text):
    Path(name).write_text(text)
    train(run, TASKS, output_dir="out", overrides=[*LEARNS, f"bank={name}", "stop_after=bank"])
    bank = read_jsonl("out/bank.jsonl")
    assert {entry["hint"] for entry in bank} == set("abcdefghij")
    assert {entry["task_id"] for entry in bank} == {task.id for task in TASKS["train"]}


def test_a_typed_list_of_ideas_keeps_its_commas():
    Path("ideas.txt").write_text(
        'Hint\nBe brief, if you can.\n\n"Quoted, as a spreadsheet saves it."\nSay "no", twice\n'
    )
    hints = [entry.hint for entry in load_given_bank(Path("ideas.txt"))]
    assert hints == ["Be brief, if you can.", "Quoted, as a spreadsheet saves it.", 'Say "no", twice']


def test_the_guide_finds_where_each_of_ten_ideas_works():
    Path("ideas.csv").write_text("hint\n" + "\n".join("abcdefghij"))
    overrides = [*LEARNS, "bank=ideas.csv", "spending.max_episodes=600"]
    train(lambda task, hint, seed: 0.8 * run(task, hint, seed).score, TASKS, output_dir="out", overrides=overrides)
    assert hints_on_test_tasks() == list("abcd")


def test_a_task_column_under_another_name_is_not_taken_for_hints_without_a_task():
    Path("hints.csv").write_text("prompt,hint\nDoor 0 is a,a")
    with pytest.raises(MempiError, match=r"line 2: there is no task.*\(prompt\)"):
        train(run, TASKS, output_dir="out", overrides=[*LEARNS, "bank=hints.csv"])


def test_the_bank_grows_from_stage_twos_own_episodes():
    train(run, TASKS, output_dir="out", overrides=[*LEARNS, "collect.tries=1", "algo.steps=3"])
    rows = {row.key: row for row in read_episodes("out")}
    sources = [rows[entry["trajectories"][0]] for entry in read_jsonl("out/hindsight.jsonl")]
    assert {row.split for row in sources} == {"train"} and {row.success for row in sources} == {True, False}
    collected = {entry["task_id"] for entry in read_jsonl("out/bank.jsonl")}
    assert {row.task_id for row in sources if row.success and row.purpose == "training"} - collected
    assert not Path("out/guide/hindsight.jsonl").exists()


def test_a_hinter_that_may_cost_money_is_asked_only_about_news():
    asked = []

    class Counting:
        def write(self, tries):
            asked.extend(episode for episodes in tries for episode in episodes)
            return [[Hint(episodes[-1].steps[0].action, tuple(episodes))] for episodes in tries]

    overrides = [*LEARNS, "collect.tries=1", "algo.steps=6", "algo.save_every=1"]
    train(run, TASKS, output_dir="out", overrides=overrides, hinter=Counting())
    stories = [(episode.task.id, episode.steps[0].action, episode.success) for episode in asked]
    assert len(TASKS["train"]) < len(stories) == len(set(stories))
    for place, episode in enumerate(asked):
        assert not any(earlier.success and earlier.task == episode.task for earlier in asked[:place])


def test_a_model_hinter_repairs_a_hint_that_failed():
    class Repairer:
        def complete(self, conversations, **_):
            prompts = [conversation[0]["content"] for conversation in conversations]
            return [Reply(p.partition("It needs ")[2][0] if "was given the hint" in p else "z") for p in prompts]

    def with_feedback(task, hint):
        return RolloutResult(float(hint == task.goal[-1]), feedback=f"It needs {task.goal[-1]}, not {hint}.")

    overrides = [*LEARNS, "collect.tries=1", "algo.steps=8"]
    train(with_feedback, TASKS, output_dir="out", overrides=overrides, hinter=LlmHinter(Repairer()))
    assert {entry["hint"] for entry in read_jsonl("out/bank.jsonl")} == {"z"}
    assert "repair" in {entry["hint_kind"] for entry in read_jsonl("out/hindsight.jsonl")}
    assert hints_on_test_tasks() == list("abcd")


@pytest.mark.parametrize(("failures", "best_step"), [([0, 2, 4], 2), ([0, 5, 5], 0), ([0, 3, 6], 1), ([6, 0, 5], 1)])
def test_an_earlier_checkpoint_wins_only_with_a_clear_lead(failures, best_step, monkeypatch):
    """`failures` has how many of eight validation tasks fail at each step."""
    steps = iter(failures)

    def scripted(groups, *rest, at_best_threshold=validator.at_best_threshold):
        failing = next(steps)
        branches = [group.branches[place < failing] for place, group in enumerate(groups)]
        played = {branch.episode.task.id: (branch.episode.key, 0.0) for branch in branches}
        return replace(at_best_threshold(groups, *rest), played=played)

    monkeypatch.setattr(validator, "at_best_threshold", scripted)
    overrides = [*LEARNS, "distill.enabled=false", "algo.imitation_weight=0", "algo.steps=2", "algo.validate_every=1"]
    train(lambda task, hint: float(hint is None), TASKS, output_dir="out", overrides=overrides)
    assert json.loads(Path("out/checkpoints/step-000002/trainer.json").read_text())["best_step"] == best_step


def test_a_guide_that_cannot_learn_the_hints_which_help_stays_silent():
    def fragile(task, hint, seed):
        result = run(task, hint, seed)
        return result if hint else replace(result, score=float(seed % 3 > 0 or int(task.id[1:]) % 3 > 0))

    overrides = [*LEARNS, "distill.enabled=false", "algo.learning_rate=1e-9", "algo.steps=6"]
    train(fragile, TASKS, output_dir="out", overrides=overrides)
    assert hints_on_test_tasks() == [None] * 4


@pytest.mark.parametrize(("algorithm", "algo", "shape"), [(Grpo, "grpo", (8, 8)), (Ppo, "ppo", (20, 1))])
def test_an_algorithm_of_your_own_gets_fresh_whole_groups(algorithm, algo, shape):
    shapes = []

    class Mine(algorithm):
        def after_update(self, groups, step):
            shapes.append((len(groups), *{len(group.branches) for group in groups}))

    train(run, TASKS, output_dir="out", overrides=[*LEARNS, f"algo={algo}", "algo.steps=2"], algorithm=Mine())
    assert shapes == [shape] * 2 and not Path("out/hindsight.jsonl").exists()


def test_ppo_trains_on_earlier_episodes_too(monkeypatch):
    sizes = []
    monkeypatch.setattr(Ppo, "after_update", lambda _, groups, step: sizes.append(len(groups)))
    train(run, TASKS, output_dir="out", overrides=[*LEARNS, "algo=ppo", "algo.steps=2"])
    assert sizes == [20, 40] and read_jsonl("out/hindsight.jsonl")


def test_an_option_that_the_default_learner_does_not_read_is_named(caplog):
    assert config("algo.kl_weight=0.1").algo.learns_from_table
    assert "algo.kl_weight has no effect" in caplog.text


def test_tasks_in_doubt_are_drawn_more_often():
    sampler = InDoubt([(1, ["settled", "open", "new"])], lambda pool, seed: {"settled": 0.0, "open": 0.2})
    drawn = [sampler.draw(1, seed)[0] for seed in range(300)]
    assert drawn.count("settled") < 5 and min(drawn.count("open"), drawn.count("new")) > 120


@pytest.mark.parametrize("sampler", [BySuite, lambda shares: InDoubt(shares, lambda pool, seed: {"small": 0.0})])
def test_suites_are_drawn_by_weight_whatever_their_size(sampler):
    sampler = sampler([(3, ["small"]), (1, [f"large {number}" for number in range(50)])])
    assert sum(sampler.draw(1, seed) == ["small"] for seed in range(400)) / 400 == pytest.approx(0.75, abs=0.07)


@pytest.mark.parametrize("paid_steps", [6, 10, 24])
def test_a_small_budget_takes_about_as_many_optimiser_steps_as_a_large_one(paid_steps):
    counts = [updates_in_step(GrpoConfig(), step / paid_steps, 1 / paid_steps) for step in range(1, paid_steps + 1)]
    assert 190 <= sum(counts) <= 230


def test_a_step_takes_no_more_updates_without_a_budget_and_a_bounded_number_with_any():
    assert [updates_in_step(GrpoConfig(), progress, 0.0) for progress in (0.0, 1.0)] == [4, 16]
    assert updates_in_step(GrpoConfig(), 1.0, 1.0) == 64


QUICK = [*SMALL, "memories=[]", "env.concurrency=0", "distill.epochs=1", "algo.replay_updates=1", "algo.search=false"]
FEW_TASKS = {"train": doors(6), "validation": doors(4, first=48), "test": doors(2, first=56)}


def with_line_ends(tasks):
    return {split: [replace(task, goal=f"{task.goal}\n") for task in own] for split, own in tasks.items()}


def test_a_secret_that_only_another_task_names_stays_out_of_hindsight():
    def logs_in(task, hint):
        messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": "login Zq7xK2mPw9"}]
        named = [{"role": "system", "content": "password: Zq7xK2mPw9"}] if task.id == "t5" else []
        return RolloutResult(1.0, messages=[*named, *messages])

    options = [*QUICK, "algo.steps=1", "hinter.verbatim=true", "guide.prompt.max_hint_tokens=30"]
    train(logs_in, FEW_TASKS, output_dir="out", overrides=options)
    assert {entry["hint"] for entry in read_jsonl("out/hindsight.jsonl")} == {"login [hidden]"}


def test_tasks_that_always_fault_are_not_drawn_more_than_the_others():
    def is_broken(task_id):
        return int(task_id[1:]) % 8 == 3

    def breaks(task, hint, seed):
        if is_broken(task.id):
            raise RuntimeError("this task is broken")
        return run(task, hint, seed)

    tasks = {"train": doors(144), "validation": doors(3, first=200), "test": doors(2, first=256)}
    train(breaks, tasks, output_dir="out", overrides=[*QUICK, "algo.steps=8", "collect.tries=1"])
    late = {(row.step, row.task_id) for row in read_episodes("out") if row.purpose == "training" and row.step > 4}
    assert sum(is_broken(task_id) for _, task_id in late) <= len(late) / 8


def test_a_users_hint_is_in_its_own_tasks_group_without_an_id_or_the_goals_line_end():
    Path("hints.csv").write_text("task,hint\n" + "\n".join(f"{task.goal},q{task.id[1]}" for task in doors(6)))

    def obeys(task, hint):
        return float(hint == f"q{task.id[1:]}")

    train(obeys, with_line_ends(FEW_TASKS), output_dir="out", overrides=[*QUICK, "bank=hints.csv", "algo.steps=8"])
    assert {row.task_id for row in read_episodes("out") if row.success} == {task.id for task in doors(6)}


def test_a_run_from_ideas_goes_on_though_they_are_dealt_anew():
    Path("ideas.csv").write_text("hint\na\nb")
    options = [*QUICK, "bank=ideas.csv", "algo.steps=1"]
    train(run, with_line_ends(FEW_TASKS), output_dir="out", overrides=options)
    train(run, with_line_ends(FEW_TASKS), output_dir="out", overrides=options)
    Path("ideas.csv").write_text("hint\na\nc")
    with pytest.raises(MempiError, match="has changed"):
        train(run, with_line_ends(FEW_TASKS), output_dir="out", overrides=options)


def test_a_budget_is_used_where_the_tasks_do_not_fill_a_step():
    tasks = {**FEW_TASKS, "train": doors(24)}
    train(run, tasks, output_dir="out", overrides=[*QUICK, "spending.max_episodes=400"])
    assert 370 <= len(read_episodes("out")) <= 400


def test_hindsight_does_not_give_back_the_hints_that_were_corrupted():
    train(run, FEW_TASKS, output_dir="out", overrides=[*QUICK, "corrupt_bank=1", "algo.steps=1"])
    collected = {row.key for row in read_episodes("out") if row.purpose == "collection"}
    assert collected and not collected & {entry["trajectories"][0] for entry in read_jsonl("out/hindsight.jsonl")}


def test_ppo_shows_a_hinter_no_failures_since_it_could_not_learn_from_them():
    shown = []

    class Notes:
        def write(self, tries):
            shown.append([episode for episodes in tries for episode in episodes])
            return [[Hint(episodes[-1].task.goal[-1], (episodes[-1],))] for episodes in tries]

    options = [*SMALL, "memories=[]", "env.concurrency=0", "algo=ppo", "algo.steps=3", "collect.tries=1"]
    train(run, TASKS, output_dir="out", overrides=options, hinter=Notes())
    in_stage_two = [episode for episodes in shown[1:] for episode in episodes]
    assert in_stage_two and all(episode.success for episode in in_stage_two)
