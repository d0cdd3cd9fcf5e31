"""What Memory-R1's policies are asked, and what their answers do: in the form that writes, and with one token."""

from collections.abc import Sequence
from dataclasses import replace

from mempi.agents.sentences import complete_sentences
from mempi.guide.prompt import PromptFormat
from mempi.memory.llm_hints import usable
from mempi.memory.memory_r1.choice_grpo import Answer, Question
from mempi.memory.store import Match
from mempi.models.loading import load_tokenizer
from mempi.sizing.shapes import shape_of
from mempi.types import Context, Entry
from mempi.utils.text import clipped

OPERATIONS = "AUDN"  # add, update, delete, no-op
NUMBERS = "0123456789"  # of the candidates; 0 is none of them
LEAST_WEIGHTS_TO_WRITE = 10**9
CHOOSING_PROMPT_TOKENS = 1024
WRITING_PROMPT_TOKENS = 3072  # room for nine candidates
SHOWN_CHARS = 240
HINT_CHARS = 800  # of an entry that is shown to be rewritten

DISTILLING = """An agent is about to do a task. These memories come from other tasks.

{memories}

The agent's task: {task}

Reply with the number of the most useful memory, or 0 if none helps. Then write one short hint for the agent's task, \
with only what it needs from the memories."""

MANAGING = """You keep an agent's memories. Reply with one letter:
A to add the new memory beside the stored one,
U to update the stored memory, and then write one short hint that holds what is useful in both,
D to delete both, if they contradict each other,
N to do nothing, if the new one adds nothing.

Stored memory. {old}
New memory. {new}"""


def can_write(model: str) -> bool:
    """Whether the model is large enough that GRPO finds useful text among its samples."""
    shape = shape_of(model)
    return shape is not None and shape.weights >= LEAST_WEIGHTS_TO_WRITE


def written(answer: Answer) -> str | None:
    """An answer's first line, without a last sentence that was cut off. None if it cannot be used."""
    text, _, rest = (answer.text or "").partition("\n")  # a chat model goes on to explain itself
    if answer.cut_off and not rest:
        text = complete_sentences(text) or text
    text = text.strip()
    return text if usable(text) else None


class OneTokenForm:
    """Each policy answers with one token. An update joins two hints, and the agent gets the selected entry as it is."""

    writes = False

    def prompt(self, model: str, max_tokens: int) -> PromptFormat:
        """How the model is shown a question."""
        return PromptFormat("{task}{observation}\nAnswer:\n", False, CHOOSING_PROMPT_TOKENS, 1)

    def selection(self, context: Context, found: Sequence[Match]) -> Question:
        """The answer policy's question: which of the retrieved entries helps with the task."""
        lines = [f"{number}. {_brief(match.entry)}" for number, match in enumerate(found, 1)]
        text = "\n".join(["Which memory helps? 0. None", *lines, f"Task: {context.task.goal[: 2 * SHOWN_CHARS]}"])
        return Question(text, NUMBERS[: len(found) + 1])

    def hint(self, found: Sequence[Match], answer: Answer) -> str | None:
        """What the agent is given for an answer to `selection`."""
        return found[int(answer.option) - 1].entry.hint if int(answer.option) else None

    def decision(self, old: Entry, new: Entry) -> Question:
        """The manager's question: what to do with a new entry, given the nearest stored one."""
        return Question(f"Stored: {_brief(old)}\nNew: {_brief(new)}\nAdd, Update, Delete or No-op?", OPERATIONS)

    def apply(self, answer: Answer, old: Entry, new: Entry) -> list[Entry]:
        """What replaces `old` for an answer to `decision`."""
        return {"A": [old, new], "U": [self._updated(answer, old, new)], "D": [], "N": [old]}[answer.option]

    def _updated(self, answer: Answer, old: Entry, new: Entry) -> Entry:
        return replace(new, hint=" ".join(dict.fromkeys([old.hint, new.hint]))[-2 * SHOWN_CHARS :])


class WritingForm(OneTokenForm):
    """After its option, the manager writes the updated entry, and the answer policy a hint from all the candidates.

    Text that cannot be used does nothing: the stored entry stays, and the agent gets no hint.
    """

    writes = True

    def prompt(self, model: str, max_tokens: int) -> PromptFormat:
        if _takes_chat(model):
            return PromptFormat("{task}{observation}", True, WRITING_PROMPT_TOKENS, max_tokens)
        return PromptFormat("{task}{observation}\nAnswer:\n", False, WRITING_PROMPT_TOKENS, max_tokens)

    def selection(self, context: Context, found: Sequence[Match]) -> Question:
        memories = "\n".join(f"{number}. {_whole(match.entry)}" for number, match in enumerate(found, 1))
        task = "\n".join(clipped(part, HINT_CHARS) for part in (context.task.goal, context.observation) if part)
        options = NUMBERS[: len(found) + 1]
        return Question(DISTILLING.format(memories=memories, task=task), options, options[1:], ". Hint:")

    def hint(self, found: Sequence[Match], answer: Answer) -> str | None:
        return written(answer)

    def decision(self, old: Entry, new: Entry) -> Question:
        cue = f"\nUpdated memory. {_whole(replace(new, hint=''))}".rstrip()  # or a small model explains its option
        return Question(MANAGING.format(old=_whole(old), new=_whole(new)), OPERATIONS, "U", cue)

    def _updated(self, answer: Answer, old: Entry, new: Entry) -> Entry:
        hint = written(answer)
        return replace(new, hint=hint) if hint else old


def _takes_chat(model: str) -> bool:
    """A vision model's template may want its content in parts, and drop plain text."""
    tokenizer = load_tokenizer(model)
    asked = {"role": "user", "content": "Which memory helps?"}
    return bool(tokenizer.chat_template) and asked["content"] in tokenizer.apply_chat_template([asked], tokenize=False)


def _brief(entry: Entry) -> str:
    return f"{entry.task[:SHOWN_CHARS]} -> {entry.hint[:SHOWN_CHARS]}"


def _whole(entry: Entry) -> str:
    return f"Task: {clipped(entry.task, SHOWN_CHARS)} Hint: {clipped(entry.hint, HINT_CHARS)}"
