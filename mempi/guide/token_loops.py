"""The two loops that draw hints a token at a time: one does the least arithmetic, and one never waits for a GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.guide.decoding import Decoder, SharedPrompts

LOOK_EVERY = 8  # tokens between two looks at whether all hints have ended; a look waits until the GPU has caught up


@dataclass(frozen=True)
class Drawing:
    """How hints are drawn. Temperature 0 is greedy."""

    end_token: int
    max_tokens: int
    temperature: float
    generator: torch.Generator  # on the CPU, so that one serves any device

    def uniforms(self, *shape: int) -> Tensor:
        """The random numbers for that many tokens: one each, which is much cheaper than `multinomial`."""
        return torch.rand(*shape, 1, generator=self.generator)

    def log_probs(self, logits: Tensor) -> Tensor:
        """The distribution that tokens are drawn from, for each row of `logits` [rows, vocabulary]."""
        return (logits.float() / (self.temperature or 1.0)).log_softmax(-1)

    def choose(self, log_probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each row of `log_probs`, given `uniforms` [rows, 1], and its log-probability: both [rows]."""
        if self.temperature:
            totals = log_probs.exp().cumsum(-1)
            tokens = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True).clamp(max=totals.shape[1] - 1)
        else:
            tokens = log_probs.argmax(-1, keepdim=True)
        return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


class Start(NamedTuple):
    """Where the hints begin: the end of each of a decoder's prompts, and the prompt that each hint continues."""

    logits: Tensor  # [prompts, vocabulary]
    states: Tensor  # [prompts, width]
    rows: list[int]  # [hints]


class Drawn(NamedTuple):
    """One hint, up to and including its end token."""

    ids: list[int]
    log_probs: list[float]
    states: Tensor  # [tokens, width], on the CPU


def draw_with_fewest_rows(decoder: Decoder, start: Start, drawing: Drawing) -> list[Drawn]:
    """Looks at every token, so that a hint leaves the batch as it ends, and hints that agree so far share a row."""
    logits, states = start.logits, start.states
    row_of_hint = dict(enumerate(start.rows))  # for those that have not ended
    places: list[list[int]] = [[] for _ in start.rows]  # of each hint's tokens, among all that are drawn
    all_tokens: list[int] = []
    all_log_probs = []
    all_states = []
    for number in range(drawing.max_tokens):
        rows = torch.tensor(list(row_of_hint.values()), device=logits.device)
        uniforms = drawing.uniforms(len(rows)).to(logits.device)
        tokens, log_probs = drawing.choose(drawing.log_probs(logits)[rows], uniforms)
        latest = tokens.tolist()
        for place, hint in enumerate(row_of_hint, len(all_tokens)):
            places[hint].append(place)
        all_tokens += latest
        all_log_probs.append(log_probs)
        all_states.append(states[rows])

        row_of_hint, parents, next_tokens = _regroup(row_of_hint, latest, drawing.end_token)
        if not row_of_hint or number == drawing.max_tokens - 1:
            break
        with torch.inference_mode():
            logits, states = decoder.advance(parents, torch.tensor(next_tokens, device=logits.device))

    log_prob_at = torch.cat(all_log_probs).tolist()
    state_at = torch.cat(all_states).cpu()
    return [
        Drawn([all_tokens[place] for place in hint], [log_prob_at[place] for place in hint], state_at[hint])
        for hint in places
    ]


def _regroup(
    row_of_hint: dict[int, int], tokens: Sequence[int], end_token: int
) -> tuple[dict[int, int], list[int], list[int]]:
    """The new row of each hint that goes on, and for each new row its parent and its token."""
    new_rows: dict[tuple[int, int], int] = {}
    going_on = {}
    for (hint, row), token in zip(row_of_hint.items(), tokens, strict=True):
        if token != end_token:
            going_on[hint] = new_rows.setdefault((row, token), len(new_rows))
    return going_on, [row for row, _ in new_rows], [token for _, token in new_rows]


def draw_in_fixed_steps(
    decoder: SharedPrompts, start: Start, drawing: Drawing, repeat: Callable[[Callable[[], None]], Iterator[None]]
) -> list[Drawn]:
    """Keeps one row for each hint until all have ended, so that `repeat` can replay the step as a graph."""
    hints = FixedSteps(decoder, start, drawing)
    steps = repeat(hints.step)
    for number in range(drawing.max_tokens - 1):
        if number % LOOK_EVERY == 0 and hints.have_all_ended():
            break
        next(steps)
    return hints.drawn()


class FixedSteps:
    """Hints that grow by one token at each `step`, with all their state on the device.

    A hint that has ended goes on with tokens that are thrown away.
    """

    def __init__(self, decoder: SharedPrompts, start: Start, drawing: Drawing) -> None:
        """Draws each hint's first token."""
        device = start.logits.device
        shape = drawing.max_tokens, len(start.rows)
        self._decoder = decoder
        self._drawing = drawing
        self._uniforms = drawing.uniforms(*shape).to(device)
        self._tokens = torch.zeros(shape, dtype=torch.long, device=device)
        self._log_probs = torch.zeros(shape, device=device)
        self._states = torch.zeros(*shape, start.states.shape[1], device=device)
        self._latest = torch.zeros_like(self._tokens[0])
        self._has_ended = torch.zeros_like(self._latest, dtype=torch.bool)
        self._written = torch.zeros(1, dtype=torch.long, device=device)  # the tokens that each hint has
        decoder.branch(start.rows)
        self._draw(start.logits[start.rows], start.states[start.rows])

    def step(self) -> None:
        """Runs the model on the latest tokens, and draws the next."""
        self._draw(*self._decoder.step(self._latest))

    def have_all_ended(self) -> bool:
        """Waits for the device."""
        return bool(self._has_ended.all())

    def drawn(self) -> list[Drawn]:
        """Each hint as it stands."""
        written = int(self._written)
        end_token = self._drawing.end_token
        tokens = self._tokens[:written].T.tolist()
        log_probs = self._log_probs[:written].T.tolist()
        states = self._states[:written].cpu()
        hints = []
        for hint, ids in enumerate(tokens):
            length = ids.index(end_token) + 1 if end_token in ids else written
            hints.append(Drawn(ids[:length], log_probs[hint][:length], states[:length, hint].clone()))
        return hints

    def _draw(self, logits: Tensor, states: Tensor) -> None:
        uniforms = self._uniforms.index_select(0, self._written)[0]
        tokens, log_probs = self._drawing.choose(self._drawing.log_probs(logits), uniforms)
        self._tokens.index_copy_(0, self._written, tokens[None])
        self._log_probs.index_copy_(0, self._written, log_probs[None])
        self._states.index_copy_(0, self._written, states[None])
        self._latest.copy_(tokens)
        self._has_ended |= tokens == self._drawing.end_token
        self._written += 1
