"""A hinter that asks a language model: first which steps were decisive, then what to learn from them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from mempi.agents.sentences import complete_sentences, sentence_ends
from mempi.bank.hinters.identifiers import identifiers_in, masked
from mempi.bank.secrets import episode_without_secrets
from mempi.errors import require
from mempi.formats.messages import read_dialogue, read_messages
from mempi.llm.replies import read_reply
from mempi.types import Episode, Hint, LanguageModel, Reply
from mempi.utils.progress import Progress
from mempi.utils.templates import check_template, fill
from mempi.utils.text import both_ends, clipped

log = logging.getLogger(__name__)

STEPS_TEMPLATE = """An agent worked on this task: {task}

{trace}

Which steps decided how it ended? Reply with at most {count} step numbers and nothing else."""

HINT_TEMPLATE = """An agent worked on this task: {task}

{traces}

{focus} Write one hint, of at most two sentences, that would help the agent with a task like this one. \
Name concrete actions and places. Reply with the hint alone."""

FOCUS = {
    "single": "Think about why it ended this way.",
    "pair": "Think about what the successful attempt did that the failed one did not.",
    "multi": "Think about what these attempts show, taken together.",
}
# In place of those, for an episode that had a hint and failed.
REPAIR = "repair"
REPAIR_FOCUS = (
    "The agent was given the hint {hint!r}, and still failed. Think about what that hint got wrong or left out."
)
# Added to the focus for a conversation, whose details are one customer's.
GENERALISE = (
    " The next task will come from someone else: give the procedure and the rule behind it, and none of this case's "
    "names, ids, dates or amounts."
)
MAX_RESULT_CHARS = 200
MAX_ACTIONS_CHARS = 2000  # shared by an episode's actions, so that a single reply is read to its end
MAX_USER_CHARS = 600
MAX_SYSTEM_CHARS = 8000
TASKS_PER_BATCH = 64  # enough to keep an endpoint busy


class LlmHinter:
    """Has a model write a hint for each of `modes` that a task's episodes allow.

    `single` reflects on the best episode, `pair` contrasts it, if it succeeded, with the best failure, and `multi`
    reads the best `max_traces` together. The model sees the results of up to `max_steps` steps of each, which it picks.
    Where even the best episode failed with a hint, as in Stage 2, the model is asked to repair that hint instead.
    A hint is never the model's thinking, nor a sentence that the token limit cut off.

    Of a conversation the model also sees the system prompt, up to `max_system_chars`, and all that the user said.
    An identifier that it copies into a hint becomes a placeholder, unless `verbatim` is set.
    """

    def __init__(
        self,
        model: LanguageModel,
        modes: Sequence[str] = tuple(FOCUS),
        max_steps: int = 3,
        max_traces: int = 4,
        max_tokens: int = 64,
        steps_template: str | None = None,
        hint_template: str | None = None,
        max_system_chars: int = MAX_SYSTEM_CHARS,
        verbatim: bool = False,
    ) -> None:
        require(modes and set(modes) <= set(FOCUS), f"hinter.modes must be among {', '.join(FOCUS)}, not {modes}")
        require(min(max_steps, max_traces, max_tokens) > 0, "the hinter's limits must be above 0")
        require(max_system_chars >= 0, f"hinter.max_system_chars must be 0 or more, not {max_system_chars}")
        self.model = model
        self.modes = modes
        self.max_steps = max_steps
        self.max_traces = max_traces
        self.max_tokens = max_tokens
        self.max_system_chars = max_system_chars
        self.verbatim = verbatim
        self.steps_template = steps_template or STEPS_TEMPLATE
        self.hint_template = hint_template or HINT_TEMPLATE
        check_template("hinter.steps_template", self.steps_template, ["trace"], ["task", "count"])
        check_template("hinter.hint_template", self.hint_template, ["traces"], ["task", "focus"])

    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        hints: list[list[Hint]] = []
        progress = Progress("reflecting on tasks", len(tries))
        losses = Counter[str]()
        for start in range(0, len(tries), TASKS_PER_BATCH):
            hints += self._reflect(tries[start : start + TASKS_PER_BATCH], losses)
            progress.advance(len(hints) - start)
        for loss, count in losses.items():
            log.warning("%d of %d hints %s", count, sum(map(len, hints)), loss)
        return hints

    def _reflect(self, tries: Sequence[Sequence[Episode]], losses: Counter[str]) -> list[list[Hint]]:
        plans = [list(self._plan(episodes)) for episodes in tries]
        reflections = [reflection for plan in plans for reflection in plan]
        decisive = self._pick_steps(list(dict.fromkeys(each for _, sources in reflections for each in sources)))
        prompts = [
            fill(
                self.hint_template,
                task=sources[0].task.goal,
                traces=self._traces(sources, decisive),
                focus=_focus(mode, sources[0]) + (GENERALISE if self._generalises(sources) else ""),
            )
            for mode, sources in reflections
        ]
        replies = iter(self._ask(prompts, self.max_tokens))
        return [
            [Hint(self._checked(self._hint(next(replies), losses), each, losses), each, mode) for mode, each in plan]
            for plan in plans
        ]

    def _traces(self, episodes: Sequence[Episode], shown: Mapping[Episode, Sequence[int]]) -> str:
        if any(episode.messages for episode in episodes):
            return conversation_traces(episodes, shown, self.max_system_chars)
        return "\n\n".join(trace(episode, shown[episode]) for episode in episodes)

    def _generalises(self, sources: Sequence[Episode]) -> bool:
        return not self.verbatim and sources[0].is_conversation

    def _checked(self, hint: str, sources: Sequence[Episode], losses: Counter[str]) -> str:
        checked = masked(hint, identifiers_in(sources)) if self._generalises(sources) else hint
        if checked != hint:
            losses["held an identifier from their episodes, which is now a placeholder such as <id>"] += 1
        return checked

    def _hint(self, reply: Reply, losses: Counter[str]) -> str:
        """The reply's hint, or nothing. What is lost is counted in `losses`, by a phrase that says why."""
        hint = two_sentences(complete_sentences(reply.text) if reply.cut else reply.text)
        limit = f"hinter.max_tokens={self.max_tokens}"
        if reply.cut_thinking:
            losses[f"are left out: the model was cut off while thinking; raise its thinking_tokens, or {limit}"] += 1
        elif reply.cut and not hint:
            losses[f"are left out: they were cut off in their first sentence; raise {limit}"] += 1
        elif not hint:
            losses["are left out: the model gave no answer" + (" after thinking" if reply.thought else "")] += 1
        elif hint != two_sentences(reply.text):
            losses[f"lose a second sentence that was cut off; raise {limit}"] += 1
        return hint

    def _plan(self, episodes: Sequence[Episode]) -> Iterator[tuple[str, tuple[Episode, ...]]]:
        readable = [episode for episode in episodes if episode.steps or episode.feedback]
        ranked = sorted(readable, key=lambda episode: episode.merit, reverse=True)
        if not ranked:
            return
        if ranked[0].hint and not ranked[0].success:
            yield REPAIR, (ranked[0],)
            return
        failures = [episode for episode in ranked if not episode.success]
        if "single" in self.modes:
            yield "single", (ranked[0],)
        if "pair" in self.modes and ranked[0].success and failures:
            yield "pair", (failures[0], ranked[0])
        if "multi" in self.modes and len(ranked) > 1:
            yield "multi", tuple(ranked[: self.max_traces])

    def _pick_steps(self, episodes: Sequence[Episode]) -> dict[Episode, Sequence[int]]:
        picked: dict[Episode, Sequence[int]] = {episode: range(1, len(episode.steps) + 1) for episode in episodes}
        long = [episode for episode in episodes if len(episode.steps) > self.max_steps]
        prompts = [
            fill(
                self.steps_template, task=each.task.goal, trace=self._traces([each], picked), count=str(self.max_steps)
            )
            for each in long
        ]
        for episode, reply in zip(long, self._ask(prompts, 8 * self.max_steps), strict=True):
            numbers = map(int, re.findall(r"\b\d{1,4}\b", reply.text))
            named = [number for number in numbers if number in picked[episode]]
            picked[episode] = list(dict.fromkeys(named))[: self.max_steps] or picked[episode][-self.max_steps :]
        return picked

    def _ask(self, prompts: Sequence[str], max_tokens: int) -> list[Reply]:
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return list(map(read_reply, self.model.complete(conversations, max_tokens=max_tokens))) if prompts else []


def _focus(mode: str, episode: Episode) -> str:
    return REPAIR_FOCUS.format(hint=episode.hint) if mode == REPAIR else FOCUS[mode]


def _action_chars(episode: Episode, at_least: int) -> int:
    return max(MAX_ACTIONS_CHARS // max(len(episode.steps), 1), at_least)


def trace(episode: Episode, shown: Sequence[int], max_chars: int | None = None) -> str:
    """An episode as text: its start, every action, the results of the steps in `shown` (from 1), and its outcome.

    The start and each result are cut to a short line, or with `max_chars` to that many from their two ends.
    Memories write their hints from it, so it shows no secret.
    """

    def clip(text: str) -> str:
        return both_ends(text, max_chars) if max_chars else " ".join(text.split())[:MAX_RESULT_CHARS]

    episode = episode_without_secrets(episode)
    action_chars = _action_chars(episode, at_least=max_chars or MAX_RESULT_CHARS)
    lines = [f"Start: {clip(episode.observation)}"]
    for number, step in enumerate(episode.steps, 1):
        result = f" -> {clip(step.result)}" if number in shown else ""
        lines.append(f"{number}. {both_ends(step.action, action_chars)}{result}")
    return "\n".join([*lines, f"Outcome: {episode.outcome}. {episode.feedback or ''}".strip()])


def conversation_traces(
    episodes: Sequence[Episode],
    shown: Mapping[Episode, Sequence[int]],
    max_system_chars: int,
    max_step_chars: int = MAX_RESULT_CHARS,
    with_outcomes: bool = True,
) -> str:
    """As `trace`, for episodes of one task: under their system prompt, and with all that the user said."""

    def clip(text: str, limit: int = max_step_chars) -> str:
        return clipped(" ".join(text.split()), limit)

    blocks = []
    instructions = ""
    for episode in episodes:
        dialogue = read_dialogue(read_messages(episode.messages), episode.task.goal)
        if max_system_chars and dialogue.instructions not in ("", instructions):
            instructions = dialogue.instructions
            blocks.append(f"The agent's instructions:\n{clipped(instructions, max_system_chars)}")
        lines = [f"Start: {clip(episode.observation)}"] if episode.observation else []
        opening = [dialogue.request.text] if dialogue.request else []
        lines += [f"User: {clip(text, MAX_USER_CHARS)}" for text in [*opening, *dialogue.user_turns.get(0, ())]]
        for number, step in enumerate(episode.steps, 1):
            said = dialogue.user_turns.get(number, ())
            result = step.result.removesuffix("\n".join(said)).strip()  # a step's result ends with the user's turns
            action = both_ends(" ".join(step.action.split()), _action_chars(episode, at_least=max_step_chars))
            lines.append(f"{number}. {action}")
            if result and number in shown[episode]:
                lines[-1] += f" -> {clip(result)}"
            lines += [f"User: {clip(text, max(MAX_USER_CHARS, max_step_chars))}" for text in said]
        if with_outcomes:
            lines.append(f"Outcome: {episode.outcome}. {episode.feedback or ''}".strip())
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def two_sentences(reply: str) -> str:
    """A reply's first two sentences on one line, without a leading "Hint:" or surrounding quotes."""
    text = re.sub(r"^\W*hint\W*:[\s*]*", "", " ".join(reply.split()), flags=re.IGNORECASE)
    if text.startswith('"') and (text.endswith('"') or text.count('"') % 2):
        text = text[1:].removesuffix('"')
    ends = sentence_ends(text)
    return text[: ends[1]] if len(ends) > 1 else text
