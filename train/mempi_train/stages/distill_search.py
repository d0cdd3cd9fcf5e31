"""`distill.search=true`: Stage 1's kinds of hint and its epochs are chosen on validation, as Stage 2's step is."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from mempi.bank.bank import of_kind
from mempi.episodes.records import STAGE_ONE_SEARCH
from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.rollout.scheduler import Scheduler
from mempi.types import Bank, Request
from mempi_configs.schema import DistillConfig, GuideConfig
from mempi_train.rl.validation import validation_tasks

log = logging.getLogger(__name__)

EPOCH_FACTORS = (0.5, 2.0)


@dataclass(frozen=True)
class Recipe:
    """One way to run Stage 1."""

    epochs: float
    hint_kind: str | None = None  # None: every kind

    def lessons(self, bank: Bank) -> Bank:
        """The part of the bank that it teaches."""
        return of_kind(bank, self.hint_kind)


def given_recipe(config: DistillConfig, bank: Bank) -> Recipe:
    """The one that the config names. A kind of hint that the bank lacks is refused."""
    kinds = sorted({entry.hint_kind for entry in bank})
    require(
        config.hint_kind in (None, *kinds),
        f"the bank has no hint of the kind distill.hint_kind={config.hint_kind}. Leave that option out"
        + (f", or give one of {', '.join(filter(None, kinds))}" if any(kinds) else ""),
    )
    return Recipe(config.epochs, config.hint_kind)


def search(bank: Bank, given: Recipe, score: Callable[[Recipe], dict[str, Any]]) -> tuple[Recipe, list[dict[str, Any]]]:
    """The best recipe, and a line of metrics for each that was tried. The earlier of two equal ones wins.

    It tries the whole bank and each kind of hint alone, and then the best of those with half and twice the epochs.
    Where `given` names a kind, only the epochs are chosen.
    """
    scores: dict[Recipe, dict[str, Any]] = {}

    def best_with(recipes: list[Recipe]) -> Recipe:
        for recipe in recipes:
            scores[recipe] = score(recipe)
            log.info("Stage 1 on %s: validation success %.2f", _described(recipe), scores[recipe]["success"])
        return max(scores, key=lambda recipe: (scores[recipe]["success"], scores[recipe]["score"]))

    kinds = sorted({entry.hint_kind for entry in given.lessons(bank)})
    best = best_with([given, *(Recipe(given.epochs, kind) for kind in kinds if len(kinds) > 1)])
    best = best_with([Recipe(factor * given.epochs, best.hint_kind) for factor in EPOCH_FACTORS])
    log.info("Stage 1: keeping the guide of %s", _described(best))
    return best, [{**asdict(recipe), **found, "chosen": recipe == best} for recipe, found in scores.items()]


def validate_stage_one(folder: Path, config: GuideConfig, scheduler: Scheduler, limit: int | None) -> dict[str, Any]:
    """Plays up to `limit` validation tasks with the greedy hints of the guide in that folder."""
    guide = Guide.from_pretrained(folder, config.device, config.dtype)
    starts = scheduler.contexts(validation_tasks(scheduler.suite, limit))
    starts = [start for start in starts if guide.prompt.fits(guide.tokenizer, start.task.goal)]
    advice = guide.advise_batch([start.shown for start in starts], threshold=0.0)
    requests = [Request(start.task.id, each.text) for start, each in zip(starts, advice, strict=True)]
    before = scheduler.table.played([STAGE_ONE_SEARCH])
    episodes = [episode for episode in scheduler.play(requests, "validating Stage 1") if not episode.fault]
    require(episodes, "every validation task ended in a fault, or is over guide.prompt.max_prompt_tokens")
    after = scheduler.table.played([STAGE_ONE_SEARCH])
    return {
        "success": fmean(episode.success for episode in episodes),
        "score": fmean(episode.score for episode in episodes),
        "episodes": after.episodes - before.episodes,
        "agent_tokens": (after.tokens or 0) - (before.tokens or 0),
    }


def _described(recipe: Recipe) -> str:
    kind = "all" if recipe.hint_kind is None else f"the {recipe.hint_kind or 'other'}"
    return f"{kind} hints for {recipe.epochs:g} epochs"
