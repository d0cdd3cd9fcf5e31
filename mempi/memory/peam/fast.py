"""The fast module: one frozen model, with a LoRA adapter for each name."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from safetensors.torch import load_file

from mempi.errors import require
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.memory.adapters import Adapters
from mempi.memory.guided import check_policy
from mempi.memory.peam.mining import Lesson, situation
from mempi.memory.peam.preference import Choice, totals, train_choices
from mempi.models.loading import load_processor, loading
from mempi.types import Action, Turn
from mempi.utils.files import write_tensors
from mempi.utils.seeding import digest, pick

ADAPTERS = "adapters.safetensors"
REMEMBERED_RANKINGS = 4096  # for each adapter


class Ranking(NamedTuple):
    """What an adapter makes of a turn with listed actions."""

    scores: torch.Tensor  # [actions]: their log-probabilities
    prompt_tokens: int


class FastModule(Adapters):
    """A small policy with named LoRA adapters. `place` is its device and dtype.

    With `sees_frames` it is a vision-language model, of which only the language model gets adapters.
    """

    def __init__(
        self,
        model: str,
        rank: int,
        max_prompt_tokens: int,
        max_tokens: int,
        place: tuple[str, str],
        seed: int,
        sees_frames: bool = False,
    ) -> None:
        check_policy(model)
        can_see = sees_frames and getattr(load_processor(model), "image_token", None)
        require(can_see or not sees_frames, f"sees_frames needs a vision-language model, and {model} is none")
        self._prompt = PromptFormat("Task: {task}\n{observation}\n>", False, max_prompt_tokens, max_tokens, sees_frames)
        super().__init__(model, self._prompt, Lora(rank, rank), place, seed)
        # Fitting plays the validation tasks after every category and for every threshold, mostly with the same weights.
        self._ranked: dict[str, LRUCache[bytes, Ranking]] = defaultdict(lambda: LRUCache(REMEMBERED_RANKINGS))

    def fits(self, task: str) -> bool:
        """Whether the task has room in the prompt."""
        return self._prompt.fits(self.guide.tokenizer, task)

    def teach(
        self,
        name: str,
        lessons: Sequence[Lesson],
        frames: Mapping[str, bytes],
        beta: float,
        weight: float,
        **settings: Any,
    ) -> None:
        """Trains the adapter `name` by behaviour cloning, and by DPO on the lessons that have a mistake.

        `frames` has the lessons' screenshots. `beta` is DPO's, and `weight` scales the DPO term. `settings` go to the
        training loop.
        """
        self._ranked.pop(name, None)
        with self.changing(name) as guide:
            choices = [
                Choice(
                    guide.encode(task, seen, frames.get(frame)),
                    self._ids(action),
                    self._ids(mistake) if mistake and weight else [],
                )
                for task, seen, action, mistake, frame in lessons
            ]
            train_choices(guide, choices, beta, weight, seed=self._seed, **settings)

    @torch.no_grad()
    def act(self, name: str, turns: Sequence[Turn]) -> list[tuple[Action, float]]:
        """For each turn, the action of the adapter `name` and its probability.

        That is a softmax over the admissible actions. Where none are listed, it is the geometric mean over the
        generated tokens, or 0 if they were cut off.
        """
        guide = self.using(name)
        rankings = self._rankings(name, [turn for turn in turns if turn.observation.actions])
        found = []
        for turn in turns:
            if options := turn.observation.actions:
                scores, prompt_tokens = rankings[_view(turn)]
                place = pick(scores.tolist(), turn.temperature, turn.seed)
                text = options[place]
                probability = float(scores.softmax(0)[place])
            else:
                prompt = self._encode(turn)
                prompt_tokens = len(prompt)
                (sample,) = guide.write(guide.prefill([prompt]), [0], turn.temperature, turn.seed)
                text = sample.text
                probability = math.exp(sum(sample.log_probs) / len(sample.ids)) * (not sample.cut_off)
            found.append((Action(text, prompt_tokens + len(self._ids(text))), probability))
        return found

    def save(self, folder: Path) -> list[str]:
        """Writes all the adapters into one file, and returns their names in the order that `load` needs."""
        names = list(self.weights)
        write_tensors(
            folder / ADAPTERS, {f"{i}/{k}": w for i, n in enumerate(names) for k, w in self.weights[n].items()}
        )
        return names

    def load(self, folder: Path, names: Sequence[str]) -> None:
        """Replaces the adapters with those in `folder`; `names` is what `save` returned."""
        self._ranked.clear()
        with loading(str(folder)):
            tensors = load_file(folder / ADAPTERS)
            shapes = self.guide.trainable_weights()
            self.replace(
                {n: {k: tensors[f"{i}/{k}"].view_as(w) for k, w in shapes.items()} for i, n in enumerate(names)}
            )

    def _rankings(self, name: str, turns: Sequence[Turn]) -> dict[bytes, Ranking]:
        """Each turn's ranking by the adapter `name`, which is in the slot, under the turn's `_view`."""
        known = self._ranked[name]
        by_view = {_view(turn): turn for turn in turns}
        rankings = {view: known[view] for view in by_view if view in known}
        new = {view: turn for view, turn in by_view.items() if view not in rankings}
        if new:
            prompts = [self._encode(turn) for turn in new.values()]
            listed = [turn.observation.actions for turn in new.values()]
            branches = [(p, self._ids(each)) for p, options in zip(prompts, listed, strict=True) for each in options]
            scores = totals(self.guide, branches).cpu().split(list(map(len, listed)))
            for view, prompt, its_scores in zip(new, prompts, scores, strict=True):
                rankings[view] = known[view] = Ranking(its_scores, len(prompt))
        return rankings

    def _encode(self, turn: Turn) -> list[int]:
        return self.guide.encode(turn.task.goal, situation(turn.start, turn.history), turn.observation.screenshot)

    def _ids(self, action: str) -> list[int]:
        return self._prompt.encode_hint(self.guide.tokenizer, f" {action}")


def _view(turn: Turn) -> bytes:
    """A digest of all that the fast module is shown of a turn."""
    text = digest(turn.task.goal, situation(turn.start, turn.history), turn.observation.actions)
    return hashlib.sha256(text.encode() + (turn.observation.screenshot or b"")).digest()
