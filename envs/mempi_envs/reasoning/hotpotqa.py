"""HotpotQA. Success is an exact match and the score is F1, both after the benchmark's normalisation."""

import re
import string
from collections import Counter
from functools import partial
from typing import Any

from mempi.errors import require
from mempi_envs.base import Scene
from mempi_envs.reasoning.problems import Problem, ProblemSuite, answered, id_of
from mempi_envs.task_files import Record, nested, text

PASSAGES = ("all", "supporting", "none")
INSTRUCTION = 'End your reply with "Answer: " and a few words.'
_ANSWER = re.compile(r"\banswer\**:[\s*]*(.+)|\bfinish\[(.{0,1000})\]", re.IGNORECASE)
_IN_PROSE = re.compile(r"\banswer is\b:?[\s*]*(.+)", re.IGNORECASE)


class HotpotQa(ProblemSuite[str]):
    """Multi-hop questions, shown with `all` their passages, only the `supporting` ones, or `none`."""

    name = "hotpotqa"
    family = "question"

    def __init__(self, data_dir: str, passages: str = "all") -> None:
        require(passages in PASSAGES, f"env.passages must be one of {', '.join(PASSAGES)}, not {passages!r}")
        super().__init__(data_dir, "answer", "HotpotQA's questions", partial(_problem, passages))

    def grade(self, gold: str, reply: str) -> Scene:
        marked = _ANSWER.findall(reply) or _IN_PROSE.findall(reply)
        answer = normalise("".join(marked[-1]) if marked else reply.strip().rpartition("\n")[2])
        return answered(answer, bool(answer) and answer == normalise(gold), f1(answer, gold))


def normalise(answer: str) -> str:
    """The answer in lower case, without punctuation, articles or extra spaces."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def f1(answer: str, gold: str) -> float:
    """Word-level F1 after normalisation. A yes or a no earns no partial score."""
    said = normalise(answer)
    wanted = normalise(gold)
    if said != wanted and {said, wanted} & {"yes", "no", "noanswer"}:
        return 0.0
    shared = (Counter(said.split()) & Counter(wanted.split())).total()
    return 2 * shared / (len(said.split()) + len(wanted.split())) if shared else 0.0


def _pairs(value: Any, second: str) -> list[tuple[str, Any]]:
    """The official files hold pairs; the Hugging Face edition holds two parallel lists."""
    value = nested(value)
    pairs = zip(value["title"], value[second], strict=True) if isinstance(value, dict) else value
    return [(title, other) for title, other in pairs]


def _problem(passages: str, record: Record) -> Problem[str]:
    goal = text(record["question"])
    gold = text("" if record["answer"] is None else str(record["answer"]))
    context = dict(_pairs(record["context"], "sentences"))
    facts = _pairs(record.get("supporting_facts") or [], "sent_id")
    titles = {"all": list(context), "supporting": [title for title, _ in facts], "none": []}[passages]
    shown = [f"{title}: {''.join(sentences)}" for title, sentences in context.items() if title in titles]
    reasons = [sentence.strip() for title, place in facts for sentence in context.get(title, [])[place : place + 1]]
    solution = f"{' '.join(reasons)}\nAnswer: {gold}"
    kind = str(record.get("type") or "all")
    return Problem(id_of(record, goal), goal, "\n".join([*shown, INSTRUCTION]), gold, solution, kind)
