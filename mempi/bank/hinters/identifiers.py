"""Finds the values that belong to one customer or one case, so that no hint teaches them."""

import re
from collections.abc import Iterable, Mapping

from mempi.formats.messages import read_dialogue, read_messages
from mempi.types import Episode

_TOKEN = re.compile(r"[^\W_](?:[\w.+@-]*[^\W_])?")
_EMAIL = re.compile(r"[^@]+@[^@]+\.\w+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d(T.*)?")
_PRICE = re.compile(r"\d{1,4}\.\d\d?")
_FIELD = re.compile(r"""(?<![\w-])["']?([\w-]{1,40})["']?\s*[:=]\s*\[?\s*["']([^"'\n]{2,80})["']""")
_NUMBERED = re.compile(
    r"\b(order|ticket|invoice|booking|account|customer|case)\s(?:#|no\.\s?)?(\d\d?)\b(?![.,-]\d)", re.I
)
_PERSONAL = re.compile(
    r"(.*_)?(ids?|uuid|email|phone|address\d?|zip|postcode|dob|password|token|username|login|iban)"
    r"|(first|last|full|given|family|user|customer|passenger)_?name|surname|user|customer|account"
    r"|(account|order|card|phone|flight|tracking|confirmation|reservation|booking)_(number|no|code|reference)"
)


def is_personal(field: str) -> bool:
    """Whether a field or an argument of this name holds an id or a person's details."""
    return bool(_PERSONAL.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", field).lower()))


def is_identifier(word: str) -> bool:
    """Whether it has the shape of an id, a date or an email address. "drawer 2", "B4" and "python3" have none."""
    digits = sum(map(str.isdigit, word))
    is_code = digits > 0 and len(word) >= 5 and (word.isupper() or digits > 2)
    is_number = word.isdigit() and digits > 2
    return bool((is_code and not _PRICE.fullmatch(word)) or is_number or _EMAIL.fullmatch(word))


def identifiers_in(episodes: Iterable[Episode]) -> dict[str, str]:
    """The identifiers that the agent was shown in these episodes, each with a placeholder such as `<order_id>`.

    What the system prompt holds is the same for everyone, and so is not one.
    """
    found: dict[str, str] = {}
    for episode in episodes:
        shared = read_dialogue(read_messages(episode.messages)).instructions.replace(episode.task.goal, "")
        shown = "\n".join([episode.task.goal, episode.observation, *(step.result for step in episode.steps)])
        values = {word: _placeholder(word) for word in _TOKEN.findall(shown) if is_identifier(word)}
        # A short number is known by the word before it, as in "order 7".
        values |= {number: f"<{noun.lower()}>" for noun, number in _NUMBERED.findall(shown)}
        # Names and codes of letters alone are known by the field that holds them.
        for name, value in _FIELD.findall("\n".join([shown, *(step.action for step in episode.steps)])):
            is_plain_word = value.isalpha() and value.islower()
            if is_personal(name) and not is_plain_word and value in shown:
                values[value] = f"<{name}>"
        found |= {value: placeholder for value, placeholder in values.items() if not mentions(shared, value)}
    return found


def masked(text: str, identifiers: Mapping[str, str]) -> str:
    """The text with a placeholder for each identifier."""
    present = sorted((value for value in identifiers if value in text), key=len, reverse=True)
    if not present:
        return text
    return re.sub(_whole("|".join(map(re.escape, present))), lambda match: identifiers[match[0]], text)


def mentions(text: str, value: str) -> bool:
    """Whether the value stands in the text, other than within a longer word."""
    return value in text and bool(re.search(_whole(re.escape(value)), text))


def _whole(pattern: str) -> str:
    return rf"(?<![^\W_])(?:{pattern})(?![^\W_])"


def _placeholder(word: str) -> str:
    if _EMAIL.fullmatch(word):
        return "<email>"
    return "<date>" if _DATE.fullmatch(word) else "<number>" if word.isdigit() else "<id>"
