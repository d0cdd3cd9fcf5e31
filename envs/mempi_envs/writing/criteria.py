"""Reads a rubric that is a list of criteria, such as `contains: refund; max_words: 20`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches

from mempi_envs.writing.judges import TESTS

PHRASE_TESTS = ("contains", "avoids")

_NAMES = "|".join(name.replace("_", "[_ -]") for name in TESTS)
_LABEL = re.compile(rf"[-*\s]*({_NAMES})[* ]*:(?:\*\*(?=\s))?\s*", re.IGNORECASE)
# What people put between two criteria on a line. `\n` and `<br>` stand for the line break that a cell cannot hold.
_BETWEEN = r"(?:[;,|]|\\n|<br ?/?>| [/&+]|\.(?= ))(?: ?and\b)?| and\b|\t"
_NEXT = re.compile(rf"(?:{_BETWEEN})(?=[-*\s]{{0,9}}(?:{_NAMES})[* ]{{0,3}}:)", re.IGNORECASE)
_QUOTED = re.compile(
    r"""(?<!\w)(?:["“][^"“”]*["”]|`[^`]*`"""
    r"|['\u2018](?:[^'\u2018\u2019]|(?<=\w)['\u2019](?=\w))*['\u2019])(?!\w)"  # an apostrophe closes nothing
)
_WORDS_AND_COLON = re.compile(r"(?<!\w)(?:(\w{1,20})[ -])?(\w{1,20}) ?:")
_UNKNOWN_LABEL = re.compile(r"[;|] ?[\w -]{1,30}:(?: |$)")
_DOUBTFUL = re.compile(r"\w(?: ?[,;|]| [(#/]| or |\.$)(?!\d)")


@dataclass(frozen=True)
class Criterion:
    """One of the `TESTS` with its value."""

    test: str
    value: str


def parse_criteria(rubric: str) -> list[Criterion]:
    """The rubric's criteria. A ValueError says why it is not such a list, or could be read in two ways."""
    lines = rubric.replace("\xa0", " ").splitlines()
    found = [each for line in lines for part in _parts(line) for each in _criteria_in(part)]
    if not found:
        raise ValueError("it is empty")
    return found


def _parts(line: str) -> Iterator[str]:
    """The line, cut wherever another criterion starts outside quotes."""
    masked = _QUOTED.sub(lambda quoted: '"' * len(quoted[0]), line)
    start = 0
    for between in _NEXT.finditer(masked):
        yield line[start : between.start()].strip()
        start = between.end()
    if line[start:].strip():
        yield re.sub(r"(?<=\w) ?;$", "", line[start:].strip())


def _criteria_in(part: str) -> list[Criterion]:
    label = _LABEL.match(part)
    if not label:
        raise ValueError(f"{part!r:.60} does not start with one of {', '.join(TESTS)} and a colon")
    test = re.sub("[ -]", "_", label[1].lower())
    value = part[label.end() :]
    if test.endswith("words"):
        if not re.fullmatch(r"[0-9]{1,9}", value):
            raise ValueError(f"{test} takes a whole number, not {value!r:.60}")
        return [Criterion(test, value)]
    quoted = [each[1:-1] for each in _QUOTED.findall(value)]
    outside = _QUOTED.sub("", value)
    if _hides_a_criterion(outside):
        raise ValueError(f"{value!r:.60} may hold another criterion; give that a line, or put quotes around the phrase")
    # To avoid "a" or "b" is to avoid both, while to contain "a" or "b" is no list of criteria.
    joints = r"[\s,;.\[\]]|\band\b" + (r"|\bor\b" if test == "avoids" else "")
    if quoted and not re.sub(joints, "", outside) and (len(quoted) == 1 or test in PHRASE_TESTS):
        found = [Criterion(test, phrase) for phrase in quoted]
    elif quoted and not re.sub(rf"{joints}|\bor\b|[/|]|\(.{{0,200}}\)", "", outside):
        raise ValueError(f"{value!r:.60} is more than one phrase in quotes")
    elif test in PHRASE_TESTS and (quoted or _DOUBTFUL.search(value)):
        raise ValueError(f"{value!r:.60} may be one phrase or several; put quotes around each phrase")
    else:
        found = [Criterion(test, value.strip('"“”'))]
    if not all(each.value.strip() for each in found):
        raise ValueError(f"{test} has no phrase")
    return found


def _hides_a_criterion(text: str) -> bool:
    """Whether text outside quotes has a criterion's name, even a misspelt one, or any label after a semicolon."""
    labels = (f"{before}_{last}".lower() for before, last in _WORDS_AND_COLON.findall(text))
    names = (name for label in labels for name in (label, label.partition("_")[2]))
    return bool(_UNKNOWN_LABEL.search(text)) or any(get_close_matches(name, TESTS, cutoff=0.85) for name in names)
