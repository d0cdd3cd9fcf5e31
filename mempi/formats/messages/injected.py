"""Parts what a user wrote from what a coding agent's own program put into the user's turn."""

import re

_INJECTED = re.compile(
    r"^(?:# AGENTS\.md instructions for .*\n+)?[ \t]*"
    r"<(system-reminder|environment_context|environment_details|user_instructions|INSTRUCTIONS|ide_opened_file"
    r"|ide_selection|local-command-caveat|local-command-stdout|local-command-stderr|command-name|command-message"
    r"|command-args|bash-input|bash-stdout|bash-stderr)>"
    r"(?:(?!<\1>)(?s:.))*?</\1>[ \t]*\n?",
    re.MULTILINE,
)
_COMMAND_NAME = re.compile(r"^[ \t]*<command-name>/?([\w:.-]+)</command-name>", re.MULTILINE)
_COMMAND_ARGUMENTS = re.compile(r"<command-args>(.*?)</command-args>", re.S)
_SLASH_COMMAND = re.compile(r"/[\w:.-]+(\s|\Z)")
RESET_COMMANDS = ("/clear", "/new", "/reset")


def users_words(text: str) -> str:
    """A user's turn without the injected blocks. A command's markup becomes the command as it was typed."""
    if "<" not in text:
        return text
    words = text
    while (shorter := _INJECTED.sub("", words).strip()) != words:  # blocks may share a line
        words = shorter
    name = _COMMAND_NAME.search(text)
    if words or not name:
        return words
    arguments = _COMMAND_ARGUMENTS.search(text)
    return f"/{name[1]} {arguments[1].strip() if arguments else ''}".strip()


def is_slash_command(text: str) -> bool:
    """Whether a user's turn is a command such as `/model small`."""
    return bool(_SLASH_COMMAND.match(text))
