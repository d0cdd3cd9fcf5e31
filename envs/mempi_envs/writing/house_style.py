"""The built-in writing tasks: three kinds of text, each with a house style that is never stated."""

from collections.abc import Iterator

THINGS = (
    "kettle", "lamp", "backpack", "umbrella", "blender", "tent", "clock", "pillow", "bicycle", "toaster", "guitar",
    "ladder", "camera", "helmet", "blanket", "radio",
)  # fmt: skip

# For each kind: the request, the rubric, and a text that meets it.
KINDS = {
    "advert": (
        "Compose a product advert for our new {}.",
        "starts_with: Meet\ncontains: warranty\ncontains: free delivery\nmax_words: 40",
        "Meet our new {}, with a warranty and free delivery.",
    ),
    "apology": (
        "Write an apology email about a broken {}.",
        "starts_with: Dear customer\ncontains: refund\ncontains: voucher\navoids: inconvenience",
        "Dear customer, we are sorry about the {}. A refund and a voucher are on their way.",
    ),
    "notice": (
        "Draft a lost property notice about a {}.",
        "starts_with: Attention\ncontains: front desk\ncontains: Friday\nmax_words: 40",
        "Attention: a {} was found. Collect it from the front desk by Friday.",
    ),
}


def rows() -> Iterator[tuple[int, dict[str, str]]]:
    """Each built-in task as a row of a rubric table, after its number within its kind."""
    for kind, (prompt, rubric, reference) in KINDS.items():
        for number, thing in enumerate(THINGS):
            yield (
                number,
                {"task": kind, "prompt": prompt.format(thing), "rubric": rubric, "reference": reference.format(thing)},
            )
