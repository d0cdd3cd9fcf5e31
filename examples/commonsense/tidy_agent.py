"""An agent for TextWorld Commonsense on llama.cpp. It says where the object belongs, and then plays valid commands.

Of the four prompts that were tried on 40 training games, this one won most of them without hints.
"""

import re
from collections.abc import Sequence

import numpy as np
from llama_cpp import Llama, llama_get_logits_ith

from mempi import Action, BaseAgent, Episode, Turn
from mempi.agents.score_cache import ScoreCache
from mempi.utils.seeding import derive_seed, digest, pick

EXAMPLES = """\
In each of these games, the player takes the loose object, opens its usual place if that is closed, and puts it there.

You are in the study. You see a desk, a filing cabinet (closed), a bookcase, a novel.
The novel belongs in the bookcase.
> take novel
You take the novel.
> put novel in bookcase
You put the novel in the bookcase.
You win.

You are in the garage. You see a workbench, a toolbox (closed), a freezer (closed), a screwdriver.
The screwdriver belongs in the toolbox.
> take screwdriver
You take the screwdriver.
> open toolbox
You open the toolbox. It's empty inside.
> put screwdriver in toolbox
You put the screwdriver in the toolbox.
You win.

"""
FILLER = re.compile(r"In \w+ part of the room you see |There is also |You also see |,? that has nothing on it")


class TidyAgent(BaseAgent):
    """Plays one room with one object. `model` is a GGUF file, and `cache` a file in which runs share its scores."""

    deterministic = True

    def __init__(self, model: str, threads: int = 1, cache: str | None = None) -> None:
        self._name = model
        self._model = Llama(model, n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False)
        self._scores = ScoreCache(cache)
        self._openings: dict[str, str] = {}  # by episode

    def act(self, turns: Sequence[Turn]) -> list[Action]:
        return [self._act(turn) for turn in turns]

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        self._openings.pop(episode_id, None)

    def _act(self, turn: Turn) -> Action:
        if turn.episode_id not in self._openings:
            self._openings[turn.episode_id] = self._opening(turn)
        steps = "".join(f"\n> {step.action}\n{step.result.strip()}" for step in turn.history)
        prompt = f"{self._openings[turn.episode_id]}{steps}\n>"
        useful = [each for each in turn.observation.actions if each.startswith(("take", "open", "put"))]
        options = [f" {each}\n" for each in useful]
        command = self._choose(prompt, options, turn.temperature, derive_seed(turn.seed, len(turn.history)))
        return Action(command.strip(), len(self._tokens(prompt + command)))

    def _opening(self, turn: Turn) -> str:
        """The room, the hint, and the place that the agent chooses."""
        room, *things = FILLER.sub("", turn.start).replace(" that is closed", " (closed)").rstrip(". \n").split(". ")
        *places, item = (re.sub(r"^(a|an|some) | \(closed\)", "", thing) for thing in things)
        prompt = f"{EXAMPLES}{room}. You see {', '.join(things)}."
        if turn.hint:
            prompt += f"\nHint: {turn.hint}"
        prompt += f"\nThe {item} belongs in the"
        return prompt + self._choose(prompt, [f" {place}." for place in places], turn.temperature, turn.seed)

    def _choose(self, prompt: str, options: Sequence[str], temperature: float, seed: int) -> str:
        """Decodes one of the options, as under a grammar. The model is asked only where they part."""
        ids = self._tokens(prompt)
        left = {option: self._tokens(option) for option in options}
        place = 0
        while len(left) > 1:
            allowed = sorted({tokens[place] for tokens in left.values()})
            scores = self._logits(ids, allowed) if len(allowed) > 1 else [0.0]
            token = allowed[pick(scores, temperature, derive_seed(seed, place))]
            ids.append(token)
            left = {option: tokens for option, tokens in left.items() if tokens[place] == token}
            place += 1
        return next(iter(left))

    def _logits(self, ids: list[int], allowed: list[int]) -> list[float]:
        key = digest(self._name, ids, allowed)
        if not (scores := self._scores.get(key)):
            model = self._model
            known = Llama.longest_token_prefix(model.input_ids[: model.n_tokens].tolist(), ids[:-1])
            model.n_tokens = known  # its KV cache is kept up to there
            model.eval(ids[known:])
            logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            scores = {str(token): float(logits[token]) for token in allowed}
            self._scores.put(key, scores)
        return [scores[str(token)] for token in allowed]

    def _tokens(self, text: str) -> list[int]:
        return self._model.tokenize(text.encode(), add_bos=False)
