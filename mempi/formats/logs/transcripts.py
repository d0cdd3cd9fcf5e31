"""Reads ReAct-style text: `> command` lines with their results, or numbered Thought, Action and Observation lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_TASK = re.compile(r"(?:your task is to|question|task|goal|instruction)[ \t]*:(.*)", re.IGNORECASE)
_LABEL = re.compile(r"(thought|think|action input|action|observation)[ \d]*:(.*)", re.IGNORECASE)
_STATUS = re.compile(r"(?:status|outcome)[ \t]*:[ \t]*(ok|succe\w+|(?:in)?correct|pass\w*|fail\w*)\W*$", re.IGNORECASE)
_LESSON = re.compile(r"(?:new plan|reflections?)[ \t]*:(.*)", re.IGNORECASE)
_GOLD = re.compile(r"correct answer[ \t]*:", re.IGNORECASE)
_BANNER = re.compile(r"-{3,} ?BEGIN (\w+) AGENTS", re.IGNORECASE)
_HEADER = re.compile(r"#{5,}$|BEGIN TRIAL|Trial summary:", re.IGNORECASE)
_VERDICT = re.compile(r"answer is (correct|incorrect)", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_GOOD = re.compile(r"ok|true|yes|correct|(re)?solved|won|(succe|pass)\w*", re.I)
_BAD = re.compile(r"false|no|incorrect|un(re)?solved|unsuccessful|lost|error|timeout|fail\w*", re.I)


@dataclass
class Transcript:
    """One episode as parsed from text, with its first observation (`start`) and any reflection on it (`lesson`)."""

    goal: str
    start: str
    success: bool | None  # None: the text does not say
    line: int = 1  # of the text, where the task is stated
    moves: list[tuple[str, list[str]]] = field(default_factory=list)  # an action, and the lines of its result
    lesson: list[str] = field(default_factory=list)


def verdict_of(word: str) -> bool | None:
    """True for a word such as "success" or "correct", False for one such as "failed", and None for any other."""
    return True if _GOOD.fullmatch(word) else False if _BAD.fullmatch(word) else None


def read_transcripts(text: str) -> Iterator[Transcript]:
    """The episodes in a text log.

    A task line starts an episode. Before "Your task is to:" stands its first observation, as in ALFWorld.
    """
    current: Transcript | None = None
    section: bool | None = None  # the outcome that a banner gives to the episodes under it
    sink: list[str] = []  # where unlabelled lines go
    owned = 0  # how many of its lines cannot be the next episode's first observation
    lines = _COLOUR.sub("", text).replace("\xa0", " ").split("\n")
    for number, line in enumerate(map(str.strip, lines), 1):
        label, status, lesson, banner = (pattern.match(line) for pattern in (_LABEL, _STATUS, _LESSON, _BANNER))
        if task := _TASK.match(line):
            start = sink.pop() if line.lower().startswith("your task") and len(sink) > owned else ""
            if current:
                yield _finished(current)
            current = Transcript(task[1].strip(), start, section, number)
            sink = []
            owned = 0
        elif label or status or lesson or banner or line.startswith(">") or _GOLD.match(line) or _HEADER.match(line):
            section = bool(verdict_of(banner[1])) if banner else section
            sink = _take(current, line, label, status, lesson) if current else []
            owned = max(len(sink), line.startswith(">"))
        elif line:
            sink.append(line)
    if current:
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
        current.success = verdict_of(status[1])
    elif lesson:
        current.lesson.append(lesson[1].strip())
        return current.lesson
    elif label and label[1].lower() == "observation":
        if not current.moves:
            current.start = label[2].strip()
            return []
        current.moves[-1][1].append(label[2].strip())
        return current.moves[-1][1]
    elif label and label[1].lower() == "action input" and current.moves:
        current.moves[-1] = f"{current.moves[-1][0]}({label[2].strip()})", []
    elif (label and label[1].lower() == "action") or (line.startswith(">") and not _LABEL.match(line[1:].strip())):
        current.moves.append(((label[2] if label else line[1:]).strip(), []))
        return current.moves[-1][1]
    return []  # thoughts, and gold answers, which the agent never saw


def _finished(transcript: Transcript) -> Transcript:
    last = " ".join(transcript.moves[-1][1]) if transcript.moves else ""
    if transcript.success is None and (verdict := _VERDICT.match(last)):
        transcript.success = verdict[1].lower() == "correct"
    return transcript
