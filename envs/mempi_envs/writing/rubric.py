"""rubric: one text for each task. The environment returns its score, and the critique as feedback."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.formats.tables import workbooks
from mempi.formats.tables.tables import read_records, read_records_in_folder
from mempi.types import SPLITS, LanguageModel
from mempi.utils.seeding import digest
from mempi_envs.base import Scene, SplitSuite, TextEnv, hash_splits, split_of_number
from mempi_envs.task_files import Record, files_in, parquet_records
from mempi_envs.writing import house_style, judges
from mempi_envs.writing.criteria import Criterion, parse_criteria

log = logging.getLogger(__name__)

COLUMNS = ("task", "prompt", "rubric")
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", *workbooks.SUFFIXES)
MAX_CHARS = 100_000
MAX_WARNINGS = 10


@dataclass(frozen=True)
class Brief:
    """One writing task. `task` is its kind, the agent sees only `prompt`, and `reference` is a text that passes."""

    task: str
    prompt: str
    rubric: str
    reference: str = ""


class Rubric(SplitSuite):
    """Writing tasks from the tables in `data_dir`, or the built-in ones. A text succeeds at `pass_score`.

    `judge` grades the rubrics that are not lists of mechanical criteria.
    """

    name = "rubric"

    def __init__(
        self, data_dir: str | None = None, judge: LanguageModel | None = None, pass_score: float = 0.75
    ) -> None:
        require(0 < pass_score <= 1, f"env.pass_score must be above 0 and at most 1, not {pass_score}")
        self.judge = judge
        self.pass_score = pass_score
        self.deterministic = judge is None
        if not data_dir:
            self.briefs = {f"{row['task']}/{number}": Brief(**row) for number, row in house_style.rows()}
            super().__init__(
                {s: [i for i in self.briefs if split_of_number(int(i.split("/")[1])) == s] for s in SPLITS[:3]}
            )
            return
        self.briefs = {
            digest(brief.task, brief.prompt)[:12]: brief for brief in self._read(Path(data_dir).expanduser())
        }
        require(self.briefs, f"env.data_dir={data_dir} holds no table with the columns {', '.join(COLUMNS)}")
        super().__init__(hash_splits(self.briefs))

    def make_env(self) -> "RubricEnv":
        return RubricEnv(self)

    def kind(self, task_id: str) -> str:
        return self.briefs[task_id].task

    def solution(self, task_id: str) -> list[str]:
        return [self.briefs[task_id].reference]

    def _read(self, root: Path) -> Iterator[Brief]:
        require(root.exists(), f"env.data_dir={root} does not exist")
        seen: dict[tuple[str, str], tuple[str, Brief]] = {}
        doubts: dict[str, str] = {}
        read = read_records_in_folder if root.is_dir() else read_records
        for path in files_in(root, SUFFIXES):
            is_parquet = path.suffix.lower() == ".parquet"
            for place, record in parquet_records(path) if is_parquet else read(path, [[c] for c in COLUMNS]):
                brief = Brief(*(_field(f"{path}, {place}", record, name) for name in (*COLUMNS, "reference")))
                for doubt in self._doubts(f"{path}, {place}", brief):
                    doubts.setdefault(doubt, f"{path}, {place}")
                first_place, first = seen.setdefault((brief.task, brief.prompt), (f"{path}, {place}", brief))
                require(
                    first == brief,
                    f"{path}, {place} has the task and prompt of {first_place}, with another rubric or reference; "
                    "keep one of the two",
                )
                yield brief
        for doubt, where in list(doubts.items())[:MAX_WARNINGS]:
            log.warning("%s: %s", where, doubt)

    def _doubts(self, where: str, brief: Brief) -> Iterator[str]:
        """Signs that the criteria are not read as they were meant. Refuses a rubric that nothing can grade."""
        try:
            criteria = parse_criteria(brief.rubric)
        except ValueError as error:
            if self.judge:
                return
            raise MempiError(
                f"{where}: this rubric needs a judge (+endpoint@env.judge=openai), as it is no list of criteria: "
                f"{error}"
            ) from error
        if brief.reference and (verdict := _by_criteria(criteria, brief.reference)).score < self.pass_score:
            yield f"the reference fails its own rubric: {verdict.critique:.200}"


class RubricEnv(TextEnv):
    """An episode of one step: the text is the action, and its score is the reward."""

    family = "writing"

    def __init__(self, suite: Rubric) -> None:
        self._suite = suite
        super().__init__(suite.task_ids("all"), max_steps=1)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._brief = self._suite.briefs[task_id]
        return self._brief.prompt, Scene("Reply with the text alone.")

    def perform(self, action: str) -> Scene:
        brief = self._brief
        judge = self._suite.judge
        text = action[:MAX_CHARS]
        try:
            criteria = parse_criteria(brief.rubric)
        except ValueError:
            criteria = []
        if judge and not criteria:
            verdict = judges.by_model(judge, brief.prompt, brief.rubric, text)
        else:
            verdict = _by_criteria(criteria, text)
        won = verdict.score >= self._suite.pass_score
        critique = verdict.critique or None
        return Scene("It is handed in.", reward=verdict.score, won=won, lost=not won, feedback=critique)


def _by_criteria(criteria: list[Criterion], text: str) -> judges.Verdict:
    return judges.by_criteria([(each.test, each.value) for each in criteria], text)


def _field(where: str, record: Record, name: str) -> str:
    value = record.get(name)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    text = "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, default=str)
    require(text or name not in COLUMNS, f"{where}: there is no {name}")
    require(len(text) <= MAX_CHARS, f"{where}: {name} is over {MAX_CHARS:,} characters")
    return text
