"""Text from models and users: decoded, and made safe to store and to show."""

import logging
import re

from mempi.errors import MempiError, require
from mempi.utils.libraries import require_library

log = logging.getLogger(__name__)

# Offered every code page, the detector misreads most short Western files, so it gets only what Windows saves.
ENCODINGS = ["utf_16", "utf_32", "cp1252"]
MAX_MESS = 1.0  # the detector's own bound refuses a short line of French
# Almost any bytes pass for Windows-1252. These show a word in another alphabet, or a character in UTF-8.
_NOT_WESTERN = re.compile(rb"[\xa1-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|[\xe2\xef\xf0][\x80-\xbf]{2}")


def decoded(raw: bytes, name: str) -> str:
    """The text of a user's file in UTF-8, UTF-16, UTF-32 or Windows-1252. Messages call the file `name`."""
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        return _detected(raw, name, len(raw) - len(error.object) + error.start)  # the error does not count a BOM
    _require_no_nul(raw, name)
    return text


def _detected(raw: bytes, name: str, start: int) -> str:
    """The text of bytes that are not UTF-8 from the offset `start` on."""
    require_library("charset-normalizer", f"{name} is not UTF-8, and reading it")
    from charset_normalizer import from_bytes

    match = from_bytes(raw, cp_isolation=ENCODINGS, threshold=MAX_MESS, preemptive_behaviour=False).best()
    if match is not None and match.bom:
        return str(match)
    _require_no_nul(raw, name)
    line = raw.count(b"\n", 0, start) + 1
    require(
        match is not None and not _NOT_WESTERN.search(raw),
        f"{name}, line {line}: not UTF-8 text, and the file is not all Windows-1252 either; save it as UTF-8",
    )
    text = str(match)
    sample = text[max(start - 30, text.rfind("\n", 0, start) + 1) : start + 30].splitlines()[0]
    log.warning("%s is read as Windows-1252, so line %d has %r; if that is wrong, save it as UTF-8", name, line, sample)
    return text


def _require_no_nul(raw: bytes, name: str) -> None:
    if b"\0" in raw:
        line = raw.count(b"\n", 0, raw.index(b"\0")) + 1
        raise MempiError(f"{name} is not a text file (line {line} has a NUL); save it as CSV or JSON Lines, in UTF-8")


def encodable(text: str) -> str:
    """The text with a question mark for each lone surrogate, which JSON can spell but no file or tokenizer takes."""
    return text.encode(errors="replace").decode()


def clipped(text: str, limit: int) -> str:
    """The first `limit` characters, followed by an ellipsis if any were cut."""
    return text if len(text) <= limit else f"{text[:limit]} ..."


def one_line(text: str) -> str:
    """The text without line breaks, and without the control characters that a terminal would obey."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", encodable(text)).split())
