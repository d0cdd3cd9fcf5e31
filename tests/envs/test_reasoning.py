import gzip
import json
from pathlib import Path

import gymnasium
import pytest
from conftest import need_module
from gymnasium.utils.env_checker import check_env
from helpers import config, evaluated
from hypothesis import given
from hypothesis import strategies as st

from mempi import MempiError
from mempi_envs.reasoning.hotpotqa import HotpotQa, f1
from mempi_envs.reasoning.humaneval import HumanEval, examples
from mempi_envs.reasoning.mathematics import Math, last_boxed
from mempi_envs.terminal.bubblewrap import Bubblewrap
from mempi_train.launching import run_training

SUITES = [
    ("math", "gsm8k", 300),
    ("math", "math500", 375),
    ("hotpotqa", "hotpotqa", 75),
    ("humaneval", "humaneval", 24),
]
DOUBLE = {
    "task_id": "double",
    "entry_point": "double",
    "prompt": 'def double(x):\n    """\n    >>> double(2)\n    4\n    """\n',
    "test": "def check(candidate):\n    assert candidate(7) == 14\n",
}


@pytest.fixture(autouse=True)
def _needs(sandbox):
    need_module("math_verify")


def saved(name, *records):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


def reply(suite, text):
    env = suite.make_env()
    env.reset(options={"task_id": suite.task_ids("all")[0]})
    seen, reward, _, _, info = env.step(text)
    return {**info, "text": seen["text"], "reward": reward}


@pytest.mark.parametrize(("env", "folder", "count"), SUITES)
def test_the_reference_solves_all_and_idling_none(env, folder, count, data):
    sample = ["max_tasks={train:8,validation:8,test:8}"] * (env == "humaneval")  # each task starts sandboxes
    for agent, success in {"reference": 1, "idle": 0}.items():
        (row,) = evaluated(f"env={env}", f"env.data_dir={data / folder}", "split=all", f"agent={agent}", *sample)[
            "results"
        ]
        assert (row["tasks"], row["success"]) == (count, success)


@pytest.mark.parametrize(("name", "folder"), [("Math", "gsm8k"), ("HotpotQA", "hotpotqa"), ("HumanEval", "humaneval")])
def test_gymnasium_and_training(name, folder, data):
    check_env(gymnasium.make(f"mempi/{name}-v0", data_dir=str(data / folder)).unwrapped)
    where = f"env={name.lower()}", f"env.data_dir={data / folder}", "agent.max_action_tokens=4"
    run_training(
        config("experiment=smoke", *where, "output_dir=run", "memories=[mempi]", "algo.steps=1", "distill.epochs=1")
    )
    assert Path("run/guide/guide.json").exists()


@pytest.mark.parametrize(
    ("gold", "text", "won"),
    [
        (r"\frac{1}{2}", r"So \boxed{0.5}.", True),
        (r"2\sqrt{2}", r"\boxed{3} or rather \boxed{\sqrt{8}}", True),
        ("1200", "She earns $1,200 in all.", True),
        ("(1,2)", r"\boxed{(2,1)}", False),
        ("12", r"12 apples, so \boxed{13}", False),
        ("12", r"\boxed{__import__('os').mkdir('hit')}", False),
    ],
)
def test_mathematics_is_compared_by_value(gold, text, won):
    found = reply(Math(saved("m.jsonl", {"problem": "?", "answer": gold})), text)
    assert found["success"] == won and "looks_solved" not in found and not Path("hit").exists()


@given(st.text("\\{}boxed $1", max_size=30))
def test_a_boxed_answer_is_found_after_anything(noise):
    assert last_boxed(noise + r" \boxed{\frac{1}{\{2\}}} x") == r"\frac{1}{\{2\}}"


def test_the_official_layout_gives_the_splits():
    for split, count in {"train": 40, "test": 3}.items():
        for number in range(count):
            saved(f"MATH/{split}/algebra/{number}.json", {"problem": f"{split} {number}", "solution": r"$\boxed 7$"})
    suite = Math("MATH")
    assert {suite.problems[each].goal for each in suite.task_ids("test")} == {"test 0", "test 1", "test 2"}
    assert len(suite.task_ids("train")) + len(suite.task_ids("validation")) == 40 > len(suite.task_ids("train"))
    assert reply(suite, "It is 7")["success"]


def test_the_hugging_face_editions_read_alike(data):
    import pyarrow
    from pyarrow import parquet

    rows = json.loads(next((data / "hotpotqa").glob("*.json")).read_text())
    for row in rows:
        row["id"] = row.pop("_id")
        for key, second in {"context": "sentences", "supporting_facts": "sent_id"}.items():
            row[key] = dict(zip(("title", second), map(list, zip(*row[key], strict=True)), strict=True))
    editions = [
        (HotpotQa, "hotpotqa", rows),
        (HumanEval, "humaneval", list(map(json.loads, gzip.open(data / "humaneval/HumanEval.jsonl.gz")))),  # noqa: SIM115
        (Math, "gsm8k", list(map(json.loads, (data / "gsm8k/test.jsonl").read_text().splitlines()))),
    ]
    for suite, folder, records in editions:
        parquet.write_table(pyarrow.Table.from_pylist(records), "test-00000-of-00001.parquet")
        assert suite("test-00000-of-00001.parquet").problems == suite(str(data / folder)).problems


def test_exact_match_and_f1():
    suite = HotpotQa(saved("h.json", {"question": "?", "answer": "The Eiffel Tower", "context": [["T", ["S."]]]}))
    assert reply(suite, "It is tall.\n**Answer:** eiffel tower.\nThis answer is from the text.")["success"]
    partly = reply(suite, "The answer is a tower in Paris")
    assert (partly["success"], partly["reward"]) == (False, pytest.approx(0.4))
    assert f1("yes it is", "yes") == 0


@pytest.mark.parametrize(
    ("text", "won", "looks_solved"),
    [
        ("    return 2 * x", True, True),
        ("if x:\n        print('noise')\n    return 2 * x", True, True),
        ("y = x\nreturn x + y", True, True),
        ("Sure:\n```python\nimport math\ndef double(x):\n    return x * 2\n```\n```\ndouble(1)\n```", True, True),
        ("return x * x", False, True),  # the visible test passes, and only that may end the attempts
        ("return 3", False, False),
        ("import os; os._exit(0)", False, False),
        ("while True: pass", False, False),
        ("I cannot do that.", False, False),
    ],
)
def test_code_is_tried_on_visible_and_hidden_tests(text, won, looks_solved):
    found = reply(HumanEval(saved("h.jsonl", DOUBLE), Bubblewrap(command_seconds=1.5)), text)
    assert (found["success"], found["looks_solved"]) == (won, looks_solved) and "14" not in found["text"]


def test_most_problems_have_visible_tests(data):
    problems = HumanEval(str(data / "humaneval")).problems.values()
    assert sum(bool(examples(problem.gold)) for problem in problems) > 100


def test_a_damaged_or_swollen_archive_is_refused(monkeypatch):
    packed = gzip.compress(b" " * 5000)
    Path("h.jsonl.gz").write_bytes(packed[:-12])
    with pytest.raises(MempiError, match="damaged gzip"):
        HumanEval(".")
    Path("h.jsonl.gz").write_bytes(packed)
    monkeypatch.setattr("mempi_envs.reasoning.problems.MAX_FILE_BYTES", 1000)
    with pytest.raises(MempiError, match="unpacks to more"):
        HumanEval(".")


def test_a_wrong_example_in_a_docstring_is_no_test():
    wrong = {
        **DOUBLE,
        "prompt": DOUBLE["prompt"].replace("4", "4\n    >>> double(3)\n    7"),
        "canonical_solution": "    return 2 * x",
    }
    assert reply(HumanEval(saved("h.jsonl", wrong)), "return x + x")["looks_solved"]


def test_files_that_each_number_their_problems_keep_them_apart():
    for split in ("train", "validation"):
        saved(f"{split}.jsonl", *({"id": n, "question": f"{split} {n}", "answer": "#### 1"} for n in range(5)))
    suite = Math(".")
    assert [suite.problems[each].goal for each in suite.task_ids("test")] == [f"validation {n}" for n in range(5)]
