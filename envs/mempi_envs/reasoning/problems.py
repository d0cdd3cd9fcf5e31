"""What the reasoning suites share: problems from a benchmark's files, and one reply to each."""

import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from mempi.rollout.suite import VALIDATION_PERCENT
from mempi.utils.seeding import derive_seed, digest
from mempi.utils.text import encodable
from mempi_envs.base import Scene, SplitSuite, TextEnv, hash_splits
from mempi_envs.task_files import Record, load_tasks

MAX_FILE_BYTES = 2**30  # HotpotQA's training file has 540 MiB
MAX_REPLY_CHARS = 50_000

Gold = TypeVar("Gold")


@dataclass(frozen=True)
class Problem(Generic[Gold]):
    """One task: `text` is shown beside the goal, `gold` is for grading, and `solution` is a reply that passes."""

    id: str
    goal: str
    text: str
    gold: Gold
    solution: str
    kind: str = "all"


def id_of(record: Record, goal: str) -> str:
    """The benchmark's own id, or one that follows from the problem, so that every edition splits alike."""
    own = next((record[key] for key in ("task_id", "unique_id", "_id", "id") if record.get(key) is not None), None)
    return digest(" ".join(goal.split()))[:12] if own is None else str(own)


class ProblemSuite(SplitSuite, Generic[Gold]):
    """The base of the one-reply suites, which each write `grade`.

    Where the files are named `train` and `test` (or `dev`, or `validation`), those are the splits.
    """

    family: str

    def __init__(self, data_dir: str, field: str, what: str, convert: Callable[[Record], Problem[Gold]]) -> None:
        """`field`, `what` and `convert` are as for `load_tasks`, except that `convert` gets the record alone."""

        def read(record: Record, _: Path) -> Problem[Gold]:
            return convert(record)

        self.problems: dict[str, Problem[Gold]] = {}
        training = list[str]()
        held_out = list[str]()
        ids: dict[str, str] = {}
        for place, problem in load_tasks(data_dir, field, what, read, MAX_FILE_BYTES).items():
            if self.problems.get(problem.id, problem).goal != problem.goal:  # each file numbers its own
                problem = replace(problem, id=place)
            # Two editions may give one problem two ids, and so two splits.
            content = digest(problem.goal.split(), problem.text, problem.gold)
            problem = replace(problem, id=ids.setdefault(content, problem.id))
            self.problems.setdefault(problem.id, problem)
            (training if "train" in re.split(r"[\W_]+", place.lower()) else held_out).append(problem.id)
        if not (training and held_out):
            super().__init__(hash_splits(self.problems))
            return
        test = dict.fromkeys(held_out)
        rest = {each: derive_seed(each) % 100 < VALIDATION_PERCENT for each in training if each not in test}
        validation, train = ([each for each, aside in rest.items() if aside == wanted] for wanted in (True, False))
        super().__init__({"train": train, "validation": validation, "test": list(test)})

    @abstractmethod
    def grade(self, gold: Gold, reply: str) -> Scene:
        """Scores a reply. The scene's text is shown to later attempts, so it must not give the verdict away."""

    def make_env(self) -> "ProblemEnv":
        return ProblemEnv(self)

    def solution(self, task_id: str) -> list[str]:
        return [self.problems[task_id].solution]

    def kind(self, task_id: str) -> str:
        return self.problems[task_id].kind


class ProblemEnv(TextEnv):
    """An episode of one step: the reply is the action, and the suite grades it."""

    def __init__(self, suite: ProblemSuite) -> None:
        self._suite = suite
        self.family = suite.family
        super().__init__(suite.task_ids("all"), max_steps=1)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._problem = self._suite.problems[task_id]
        return self._problem.goal, Scene(self._problem.text)

    def perform(self, action: str) -> Scene:
        reply = encodable(action[-MAX_REPLY_CHARS:])
        return self._suite.grade(self._problem.gold, reply)


def answered(answer: str, won: bool, score: float) -> Scene:
    """The closing scene for an extracted answer. Its text repeats the answer without saying whether it is right."""
    told = f"Your answer is {answer[:200]}." if answer else "Your reply holds no answer."
    visible = None if answer else False
    return Scene(
        told, reward=score, won=won, lost=not won, understood=bool(answer), looks_solved=visible, answer=answer
    )
