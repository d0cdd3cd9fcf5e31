"""Where the sentences of a model's reply end."""

import re

_END = re.compile(r"[.!?][\"'\u201d)*`]{0,3}(?=\s|\Z)|[\u3002\uff01\uff1f]")
_NO_END = re.compile(r"(?:(?:\A|\n|[.:!?]\s)\s*\d{1,2}|\b(?:e\.g|i\.e|vs))\.\Z")  # a list's number, an abbreviation
_LOOK_BACK = 16


def sentence_ends(text: str) -> list[int]:
    """The position after each complete sentence."""
    ends = [found.end() for found in _END.finditer(text)]
    return [end for end in ends if not _NO_END.search(text, max(end - _LOOK_BACK, 0), end)]


def complete_sentences(text: str) -> str:
    """A text that was cut off, without its unfinished sentence. Empty if it has no other."""
    return text[: max(sentence_ends(text), default=0)]
