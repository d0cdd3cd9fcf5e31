"""Text from models and users, made safe to store and to show."""


def encodable(text: str) -> str:
    """The text with a question mark for each lone surrogate, which JSON can spell but no file or tokenizer takes."""
    return text.encode(errors="replace").decode()


def clipped(text: str, limit: int) -> str:
    """The first `limit` characters, followed by an ellipsis if any were cut."""
    return text if len(text) <= limit else f"{text[:limit]} ..."
