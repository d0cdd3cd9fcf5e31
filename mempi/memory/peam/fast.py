"""The fast module: one frozen model, with a LoRA adapter for each name."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mempi.finetuning.preference import Choice, totals, train_choices
from mempi.guide.backbone import Lora, check_backbone
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.memory.peam.mining import Lesson, situation
from mempi.models.loading import loading
from mempi.types import Action, Turn
from mempi.utils.files import write_tensors
from mempi.utils.seeding import pick

ADAPTERS = "adapters.safetensors"


class FastModule:
    """A small policy with named LoRA adapters. `place` is its device and dtype.

    Adapters take turns in the model's one LoRA slot, so training one cannot touch another.
    """

    def __init__(
        self, model: str, rank: int, max_prompt_tokens: int, max_tokens: int, place: tuple[str, str], seed: int
    ) -> None:
        check_backbone(model)
        self._model = model
        self._lora = Lora(rank, rank)
        self._place = place
        self._seed = seed
        self._prompt = PromptFormat("Task: {task}\n{observation}\n>", False, max_prompt_tokens, max_tokens)
        self.adapters: dict[str, dict[str, torch.Tensor]] = {}
        self._in_use: str | None = None

    @cached_property
    def guide(self) -> Guide:
        """The model with its LoRA slot, built on first use."""
        torch.manual_seed(self._seed)
        guide = Guide.create(self._model, self._prompt, self._lora, *self._place)
        self._blank = _copy(guide)
        self._in_use = None
        return guide

    def fits(self, task: str) -> bool:
        """Whether the task has room in the prompt."""
        return self._prompt.fits(self.guide.tokenizer, task)

    def teach(self, name: str, lessons: Sequence[Lesson], beta: float, weight: float, **settings: Any) -> None:
        """Trains the adapter `name` by behaviour cloning, and by DPO on the lessons that have a mistake.

        `beta` is DPO's, and `weight` scales the DPO term. `settings` go to the training loop.
        """
        guide = self._using(name)
        choices = [
            Choice(guide.encode(task, seen), self._ids(action), self._ids(mistake) if mistake and weight else [])
            for task, seen, action, mistake in lessons
        ]
        self._in_use = None  # until it is whole
        train_choices(guide, choices, beta, weight, seed=self._seed, **settings)
        self.adapters[name] = _copy(guide)
        self._in_use = name

    @torch.no_grad()
    def act(self, name: str, turns: Sequence[Turn]) -> list[tuple[Action, float]]:
        """For each turn, the action of the adapter `name` and its probability.

        That is a softmax over the admissible actions. Where none are listed, it is the geometric mean over the
        generated tokens, or 0 if they were cut off.
        """
        guide = self._using(name)
        found = []
        prompts = [guide.encode(turn.task.goal, situation(turn.start, turn.history)) for turn in turns]
        listed = [turn.observation.actions for turn in turns]
        branches = [(p, self._ids(option)) for p, options in zip(prompts, listed, strict=True) for option in options]
        scores = (totals(guide, branches) if branches else torch.zeros(0)).split(list(map(len, listed)))
        for turn, prompt, its_scores in zip(turns, prompts, scores, strict=True):
            if options := turn.observation.actions:
                place = pick(its_scores.tolist(), turn.temperature, turn.seed)
                text = options[place]
                probability = float(its_scores.softmax(0)[place])
            else:
                (sample,) = guide.write(guide.prefill([prompt]), [0], turn.temperature, turn.seed)
                text = sample.text
                probability = math.exp(sum(sample.log_probs) / len(sample.ids)) * (not sample.cut_off)
            found.append((Action(text, len(prompt) + len(self._ids(text))), probability))
        return found

    def save(self, folder: Path) -> list[str]:
        """Writes all the adapters into one file, and returns their names in the order that `load` needs."""
        names = list(self.adapters)
        write_tensors(
            folder / ADAPTERS, {f"{i}/{k}": w for i, n in enumerate(names) for k, w in self.adapters[n].items()}
        )
        return names

    def load(self, folder: Path, names: Sequence[str]) -> None:
        """Replaces the adapters with those in `folder`; `names` is what `save` returned."""
        with loading(str(folder)):
            tensors = load_file(folder / ADAPTERS)
            shapes = self.guide.trainable_weights()
            self.adapters = {
                n: {k: tensors[f"{i}/{k}"].view_as(w) for k, w in shapes.items()} for i, n in enumerate(names)
            }
        self._in_use = None

    def close(self) -> None:
        """Frees the model, and keeps the adapters."""
        vars(self).pop("guide", None)

    def _ids(self, action: str) -> list[int]:
        return self._prompt.encode_hint(self.guide.tokenizer, f" {action}")

    @torch.no_grad()
    def _using(self, name: str) -> Guide:
        guide = self.guide
        if name != self._in_use:
            for key, weight in guide.trainable_weights().items():
                weight.copy_(self.adapters.get(name, self._blank)[key])
            self._in_use = name
        return guide


def _copy(guide: Guide) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in guide.trainable_weights().items()}
