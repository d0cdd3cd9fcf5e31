"""The fast module: one frozen model, with a LoRA adapter for each name."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mempi.errors import require
from mempi.finetuning.preference import Choice, totals, train_choices
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.memory.adapters import Adapters
from mempi.memory.guided import check_policy
from mempi.memory.peam.mining import Lesson, situation
from mempi.models.loading import load_processor, loading
from mempi.types import Action, Turn
from mempi.utils.files import write_tensors
from mempi.utils.seeding import pick

ADAPTERS = "adapters.safetensors"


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
        found = []
        prompts = [
            guide.encode(turn.task.goal, situation(turn.start, turn.history), turn.observation.screenshot)
            for turn in turns
        ]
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
        names = list(self.weights)
        write_tensors(
            folder / ADAPTERS, {f"{i}/{k}": w for i, n in enumerate(names) for k, w in self.weights[n].items()}
        )
        return names

    def load(self, folder: Path, names: Sequence[str]) -> None:
        """Replaces the adapters with those in `folder`; `names` is what `save` returned."""
        with loading(str(folder)):
            tensors = load_file(folder / ADAPTERS)
            shapes = self.guide.trainable_weights()
            self.replace(
                {n: {k: tensors[f"{i}/{k}"].view_as(w) for k, w in shapes.items()} for i, n in enumerate(names)}
            )

    def _ids(self, action: str) -> list[int]:
        return self._prompt.encode_hint(self.guide.tokenizer, f" {action}")
