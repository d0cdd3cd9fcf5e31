"""Text from models and users: decoded, and made safe to store and to show."""

import logging
import re

from mempi.errors import MempiError, require
from mempi.utils.libraries import require_library

log = logging.getLogger(__name__)

# One code page for each alphabet. Offered several Latin ones, the detector misreads short Western files.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1251", "cp1253", "gb18030", "cp932")


def decoded(raw: bytes, name: str) -> str:
    """The text of a user's file: UTF-8, or else in the encoding that chardet names. Messages call the file `name`."""
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = _in_detected_encoding(raw, name)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise MempiError(f"{name} is not a text file (line {line} has a NUL); save it as CSV or JSON Lines, in UTF-8")
    return text


def _in_detected_encoding(raw: bytes, name: str) -> str:
    require_library("chardet", f"{name} is not UTF-8, and reading it")
    from chardet import detect

    encoding = detect(raw, include_encodings=ENCODINGS, max_bytes=len(raw))["encoding"]
    require(encoding, f"{name} is not a text file; save it as CSV or JSON Lines, in UTF-8")
    try:
        text = raw.decode(str(encoding))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MempiError(
            f"{name}, line {line}: not {encoding} like the rest of the file ({error.reason}); save it as UTF-8"
        ) from error
    if not str(encoding).lower().startswith("utf"):
        _show_guess(text, name, str(encoding))
    return text


def _show_guess(text: str, name: str, encoding: str) -> None:
    """A few letters cannot prove a code page, so the user is shown the first that depend on it."""
    if sample := re.search(r"[^\r\n]{0,30}[^\x00-\x7f][^\r\n]{0,30}", text):
        line = text.count("\n", 0, sample.start()) + 1
        advice = "if that is wrong, save it as UTF-8"
        log.warning("%s is read as %s, so line %d has %r; %s", name, encoding, line, sample[0], advice)


def encodable(text: str) -> str:
    """The text with a question mark for each lone surrogate, which JSON can spell but no file or tokenizer takes."""
    return text.encode(errors="replace").decode()


def clipped(text: str, limit: int) -> str:
    """The first `limit` characters, followed by an ellipsis if any were cut."""
    return text if len(text) <= limit else f"{text[:limit]} ..."


def both_ends(text: str, limit: int) -> str:
    """`limit` characters of a longer text, half from each end, since an answer comes last."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} ... {text[len(text) - half :]}"


def one_line(text: str) -> str:
    """The text without line breaks, and without the control characters that a terminal would obey."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", encodable(text)).split())
