"""The review lengths of Advisor Models (Asawa et al., arXiv:2510.02453): each reader wants so many words."""

from mempi.errors import require
from mempi_envs.base import Scene
from mempi_envs.reasoning.problems import Problem, ProblemSuite, id_of
from mempi_envs.task_files import Record, nested, text

MAX_WANTED_WORDS = 5000  # a longer review would be cut before it is graded


class ReviewLengths(ProblemSuite[int]):
    """Requests from the authors' files in `data_dir`. A task names its reader, and nothing tells what that one wants.

    A review succeeds at `pass_score`.
    """

    name = "review_lengths"
    family = "writing"

    def __init__(self, data_dir: str, pass_score: float = 0.8) -> None:
        require(0 < pass_score <= 1, f"env.pass_score must be above 0 and at most 1, not {pass_score}")
        self.pass_score = pass_score
        super().__init__(data_dir, "original_question", "Advisor Models' requests for a review's length", _request)

    def grade(self, gold: int, reply: str) -> Scene:
        score = length_score(len(reply.split()), gold)
        won = score >= self.pass_score
        return Scene("It is handed in.", reward=score, won=won, lost=not won)


def length_score(words: int, wanted: int) -> float:
    """The authors' score: 1 at the wanted length, and one half for no words or for twice as many."""
    return wanted / (wanted + abs(words - wanted))


def _request(record: Record) -> Problem[int]:
    reader = text(record["person"])
    goal = f"{text(record['original_question'])} The review is for {reader}."
    wanted = nested(record["reward_spec"])["length"]
    if isinstance(wanted, bool) or wanted not in range(1, MAX_WANTED_WORDS + 1):
        raise ValueError(f"its length must be a whole number from 1 to {MAX_WANTED_WORDS:,}, not {wanted!r:.40}")
    wanted = int(wanted)
    return Problem(id_of(record, goal), goal, "Reply with the review alone.", wanted, "Good. " * wanted, reader)
