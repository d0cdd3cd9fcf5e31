"""Finds keys and passwords in text, and hides them. It imports no torch, and never uses the network.

A secret is known by its shape, from Kingfisher's rules for some hundreds of services; by what stands before it, as in
`PGPASSWORD=…`; or by being the value of an environment variable such as `OPENAI_API_KEY`.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

HIDDEN = "[hidden]"
MIN_KNOWN_CHARS = 6  # a shorter secret is hidden only where it is named, since it may also be a word or a number
MIN_KEY_CHARS = 8

_PASSWORD_NAME = r"pass(?:word|wd|phrase)|db[_-]?pass|(?-i:_PASS|_PWD)"
_KEY_NAME = (
    r"(?:api|access|secret|private|auth|account|license|subscription|master|signing)[_ -]?key"
    r"|secret|token|credentials?|authorization|cookie"
)
_SECRET_NAME = re.compile(rf"(?:{_PASSWORD_NAME}|{_KEY_NAME}|(?-i:_KEY))$", re.IGNORECASE)
# It ends where a shell's word, a URL's parameter or a quotation does. JSON within JSON has its quotes escaped.
_VALUE = r"""(?:\\*(?P<quote>["'`])(?P<quoted>[^\n]{1,400}?)\\*(?P=quote)|(?P<bare>[^\s"'`\\&;,]+))"""
_ASSIGNED = r"""\\*["']?(?:[ \t]*(?:=>|[:=](?!=))[ \t]*|[ \t]is:?[ \t])"""
_WORD_BREAK = r"""(?:[ \t]+|\\*["'],[ \t]*)"""  # in a command line, or in the repr of its list of words

# In these places any value is a secret.
_SECRET_PLACES = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:{_PASSWORD_NAME}|(?-i:API_?KEY|SECRET|TOKEN))=(?!=){_VALUE}",
        rf"""(?:{_PASSWORD_NAME}|api[_ -]?key){_ASSIGNED}(?=\\*["'`]){_VALUE}""",
        rf"(?<![\w-])--(?!no-|ask-)[\w-]{{0,30}}(?:password|passwd|passphrase|api-?key){_WORD_BREAK}(?!-){_VALUE}",
        rf"""authorization{_ASSIGNED}\\*["']?(?:bearer|basic|token)[ \t]+{_VALUE}""",
        r"""://[^\s/:@"']{0,100}:(?P<bare>[^\s/"']{1,200})@""",
        r"""\bcurl\b[^\n|;]{0,300}?\s(?-i:-u|--user)[ =]?\\*["']?[^\s:"']+:(?P<bare>[^\s"'\\]+)""",
        rf"\b(?:mysql|mariadb)[\w-]{{0,10}}\s(?:[^\n|;&]{{0,200}}?\s)?(?-i:-p){_VALUE}",
        rf"\b(?:sshpass -p|(?:docker login|redis-cli(?= ))[^\n|;&]{{0,200}}? (?-i:-a|-p(?! \d+\b))) ?{_VALUE}",
        rf"\bidentified by (?=\\*['\"]){_VALUE}",
        r"(?-i:-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----)(?P<quoted>(?:[\w\s+/=\\:,]|-(?!-))+)",
    )
)
# In these, prose and code have ordinary words too, so the value must look like a key.
_LIKELY_PLACES = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:{_PASSWORD_NAME}|{_KEY_NAME}|(?-i:_KEY)){_ASSIGNED}{_VALUE}",
        rf"(?<![\w-])--?[\w-]{{0,30}}(?:key|token|secret|auth|pass)(?:=|{_WORD_BREAK})(?!-){_VALUE}",
        rf"(?:\bbearer |\bapi[ _-]?key |[?&](?:key|sig|signature|auth)=){_VALUE}",
        r"://(?P<bare>[\w-]{16,200})@",
        # Gateways copy these prefixes, and logs cut keys short, so the scanner's exact lengths miss them.
        r"(?<![\w-])(?P<bare>(?-i:sk-|[sr]k_(?:live|test)_|hf_|gh[pousr]_|xox[abp]-|AKIA)[\w-]{12,})",
    )
)
_STAND_IN = re.compile(r"[$<{\[(%*….]|(?:none|null|true|false|required|string|str|password|bearer|empty)$", re.I)
_CODE_OR_PATH = re.compile(r"[A-Za-z_][\w.]*[(\[]|[A-Za-z_]+(?:\.[A-Za-z_]\w*)+$|[~.]?/[a-z.]+/|\w+://")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{20}|(?<![A-Za-z0-9])(?=[A-Za-z]*\d)[A-Za-z0-9]{10}")
_STOCK_PASSWORDS = ("postgres", "secret", "example", "default")  # they are also words that hints need

Span = tuple[int, int]


def hide_secrets(text: str, known: Collection[str] = ()) -> str:
    """The text with `[hidden]` for each key or password. `known` has secrets that were found elsewhere."""
    return _hidden_at(text, _secret_spans(text), known)


def hide_secrets_in(data: Any, known: Collection[str] = ()) -> Any:
    """A copy of nested mappings and lists, with the secrets hidden in all their strings."""
    if isinstance(data, str):
        return hide_secrets(data, known)
    if isinstance(data, Mapping):
        return {
            name: HIDDEN if _is_secret_field(name, value) else hide_secrets_in(value, known)
            for name, value in data.items()
        }
    if isinstance(data, list | tuple):
        items = [
            _hidden_at(str(item), spans, known) if spans else hide_secrets_in(item, known)
            for item, spans in _read_as_command(data)
        ]
        return items if isinstance(data, list) else tuple(items)
    return data


def secrets_in(data: Any) -> set[str]:
    """The secrets in a text, or in nested mappings and lists."""
    secrets = set()
    if isinstance(data, str):
        secrets = {data[start:end] for start, end in _secret_spans(data)}
        secrets.update(value for value in _environment_secrets() if value in data)
    elif isinstance(data, Mapping):
        for name, value in data.items():
            secrets |= {str(value)} if _is_secret_field(name, value) else secrets_in(value)
    elif isinstance(data, list | tuple):
        for item, spans in _read_as_command(data):
            secrets |= {str(item)[start:end] for start, end in spans} or secrets_in(item)
    return secrets


def _hidden_at(text: str, spans: Sequence[Span], known: Collection[str]) -> str:
    """Hides those spans, and wherever else their values or the known ones stand."""
    spans = list(spans)
    for value in {*known, *_environment_secrets(), *(text[start:end] for start, end in spans)}:
        if value in text and len(value) >= MIN_KNOWN_CHARS and value not in _STOCK_PASSWORDS:
            whole_word = rf"(?<![A-Za-z]){value}(?![A-Za-z])" if value.isalpha() else re.escape(value)
            spans += [match.span() for match in re.finditer(whole_word, text)]
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _read_as_command(items: Sequence[Any]) -> Iterator[tuple[Any, list[Span]]]:
    """Each item, with the spans of its secrets if the list is a command's words, where a flag names the next word."""
    words = [str(item) if isinstance(item, str | int) else "" for item in items]
    has_flags = any(word.startswith("-") for word in words)
    line_spans = _secret_spans(" ".join(words)) if has_flags else ()
    offset = 0
    for item, word in zip(items, words, strict=True):
        spans = [(start - offset, end - offset) for start, end in line_spans if 0 <= start - offset < len(word)]
        is_all_secret = any(start == 0 for start, _ in spans)  # a space does not end a word in a list
        yield item, [(0, len(word))] if is_all_secret else spans
        offset += len(word) + 1


def _is_secret_field(name: object, value: Any) -> bool:
    """Whether a field's name makes all of its value a secret."""
    if not isinstance(value, str | int) or not _SECRET_NAME.search(str(name)):
        return False
    before = f"{name}: '"
    return (len(before), len(before) + len(str(value))) in _placed_spans(f"{before}{value}'")


@lru_cache(maxsize=1024)  # every episode repeats the system prompt
def _secret_spans(text: str) -> tuple[Span, ...]:
    spans = list(_placed_spans(text))
    if _RANDOM_RUN.search(text):  # most texts hold nothing like a key, and need not wait for the rules to load
        for secret in _scanned(text):
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
    return tuple(spans)


def _placed_spans(text: str) -> Iterator[Span]:
    """The values that are secrets by what stands before them."""
    for pattern in (*_SECRET_PLACES, *_LIKELY_PLACES):
        for match in pattern.finditer(text):
            is_quoted = match.groupdict().get("quoted") is not None
            start = match.start("quoted" if is_quoted else "bare")
            value = match["quoted"] if is_quoted else match["bare"].rstrip(".:)]}")
            if not value or _STAND_IN.match(value) or (not is_quoted and _CODE_OR_PATH.match(value)):
                continue
            if pattern in _SECRET_PLACES or _looks_like_a_key(value, "pass" in match[0].lower()):
                yield start, start + len(value)


def _looks_like_a_key(value: str, is_password: bool = False) -> bool:
    if len(value) < (MIN_KNOWN_CHARS if is_password else MIN_KEY_CHARS) or " " in value or _CODE_OR_PATH.match(value):
        return False
    has_digit = any(map(str.isdigit, value))
    return (has_digit and (is_password or any(map(str.isalpha, value)))) or bool(_RANDOM_RUN.search(value))


def _scanned(text: str) -> list[str]:
    scanner = _scanner()
    findings = scanner.scan(text.encode(errors="replace")) if scanner else []
    return [finding.secret for finding in findings if finding.visible and HIDDEN not in finding.secret]


@cache
def _scanner() -> Any:
    """None in a worker under another interpreter. What such a worker reports is hidden again where it arrives."""
    if not find_spec("kingfisher_sdk"):
        return None
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)


def _environment_secrets() -> list[str]:
    values = (os.environ.get(name, "") for name in _secret_names(tuple(os.environ)))
    return [value for value in values if _looks_like_a_key(value)]


@lru_cache(maxsize=1)
def _secret_names(names: tuple[str, ...]) -> list[str]:
    return list(filter(_SECRET_NAME.search, names))
