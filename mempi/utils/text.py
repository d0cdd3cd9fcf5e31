"""Text from models and users, made safe to store and to show."""


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no file or tokenizer takes. Each becomes a question mark."""
    return text.encode(errors="replace").decode()


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} ..."
