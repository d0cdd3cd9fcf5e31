"""Reads ReAct-style text: `> command` lines with their results, or numbered Thought, Action and Observation lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_TASK = re.compile(r"(?:your task is to|question|task|goal|instruction)[ \t]*:(.*)", re.IGNORECASE)
_LABEL = re.compile(r"(thought|think|action|observation)[ \d]*:(.*)", re.IGNORECASE)
_STATUS = re.compile(r"(?:status|outcome)[ \t]*:[ \t]*(\w+)\W*$", re.IGNORECASE)
_LESSON = re.compile(r"(?:new plan|reflections?)[ \t]*:(.*)", re.IGNORECASE)
_GOLD = re.compile(r"correct answer[ \t]*:", re.IGNORECASE)
_BANNER = re.compile(r"-{3,} ?BEGIN (\w+) AGENTS", re.IGNORECASE)
_HEADER = re.compile(r"#{5,}$|BEGIN TRIAL|Trial summary:", re.IGNORECASE)
_VERDICT = re.compile(r"answer is (correct|incorrect)", re.IGNORECASE)
SUCCEEDED = ("ok", "success", "succeeded", "correct", "pass", "passed")


@dataclass
class Transcript:
    line: int
    goal: str
    start: str
    success: bool | None  # None: the text does not say
    moves: list[tuple[str, list[str]]] = field(default_factory=list)  # an action, and the lines of its result
    lesson: list[str] = field(default_factory=list)


def read_transcripts(text: str) -> Iterator[Transcript]:
    """A task line starts an episode. The unlabelled lines just before it, if any, are its first observation."""
    current: Transcript | None = None
    section: bool | None = None
    loose: list[str] = []  # since the last blank or labelled line
    sink: list[str] = []  # where unlabelled lines belong unless a task line claims them
    after_blank = True
    for number, line in enumerate((line.strip() for line in text.split("\n")), 1):
        task, label = _TASK.match(line), _LABEL.match(line)
        if task:
            if current:
                # Without a blank line, only the last loose line can be told from the result before it.
                claimed = loose if after_blank else loose[1:][-1:]
                sink += loose[: len(loose) - len(claimed)]
                loose = claimed
                yield _finished(current)
            numbered = line.lower().startswith("question")
            current = Transcript(number, task[1].strip(), "" if numbered else "\n".join(loose), section)
            loose, sink, after_blank = [], [], False
            continue
        marks = (_STATUS.match(line), _LESSON.match(line), _BANNER.match(line), _GOLD.match(line), _HEADER.match(line))
        if line and not (label or line.startswith(">") or any(marks)):
            loose.append(line)
            continue
        if not line:
            if sink or not loose or (current and current.moves):
                sink += loose
                loose, after_blank = [], bool(sink) or current is None
            continue
        if current and not current.moves and not current.start and not sink:
            current.start = "\n".join(loose)
        sink += loose
        loose, after_blank = [], False
        status, lesson, banner, _, _ = marks
        if banner:
            section = banner[1].lower() in SUCCEEDED
        sink = _take(current, line, label, status, lesson) if current else []
    if current:
        sink += loose
        yield _finished(current)


def _take(
    current: Transcript,
    line: str,
    label: re.Match[str] | None,
    status: re.Match[str] | None,
    lesson: re.Match[str] | None,
) -> list[str]:
    """Records a labelled line, and returns where the unlabelled lines after it go."""
    if status:
        current.success = status[1].lower() in SUCCEEDED
    elif lesson:
        current.lesson.append(lesson[1].strip())
        return current.lesson
    elif label and label[1].lower() == "observation":
        if not current.moves:
            current.start = label[2].strip()
            return []
        current.moves[-1][1].append(label[2].strip())
        return current.moves[-1][1]
    elif (label and label[1].lower() == "action") or (line.startswith(">") and not _LABEL.match(line[1:].strip())):
        current.moves.append(((label[2] if label else line[1:]).strip(), []))
        return current.moves[-1][1]
    return []  # thoughts, and gold answers, which the agent never saw


def _finished(transcript: Transcript) -> Transcript:
    last = " ".join(transcript.moves[-1][1]) if transcript.moves else ""
    if transcript.success is None and (verdict := _VERDICT.match(last)):
        transcript.success = verdict[1].lower() == "correct"
    return transcript
