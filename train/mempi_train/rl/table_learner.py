"""The default learner of `algo=grpo` in Stage 2: what it plays, and how it trains on all that has been played."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, islice
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from mempi.guide.sampling import Sample
from mempi.learner.content import Lesson, content_loss_terms
from mempi.learner.decision import fit_decision, held_out_probabilities
from mempi.learner.evidence import Situation
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed
from mempi_configs.schema import GrpoConfig
from mempi_train.algorithms.base import Algorithm
from mempi_train.engines.ddp import DdpEngine
from mempi_train.rl.experience import Experience
from mempi_train.rl.groups import Plan
from mempi_train.rl.ranks import Ranks
from mempi_train.rl.recollection import Recollection
from mempi_train.rl.threshold import Trial
from mempi_train.rl.training_log import situation_of

T = TypeVar("T")

POOL_FACTOR = 2  # situations that are valued for each that is trained on
MAX_WIDENING = 4  # of a task's group, where there are too few tasks to fill a step
LEARNING_STEPS = 24  # a budget that pays for fewer steps still gets the optimiser steps of this many
MAX_STRETCH = 4  # of a step's updates, for that
DRAWS_OF_A_TASK = 3  # on average, after which one that has no episode is taken to be unplayable
DECISION_SITUATIONS = 192  # that the decision head is fitted to, at most; the guide writes a hint for each


def updates_in_step(config: GrpoConfig, progress: float, step_cost: float) -> int:
    """The optimiser steps to take. Later targets are better, so they rise from half of `replay_updates` to twice that.

    A guide needs a hundred or more before its hints follow the task, so a small budget's few steps each take more.
    `step_cost` is a step's mean share of the budget that paid for it.
    """
    stretch = LEARNING_STEPS * step_cost
    ramp = 0.5 + 1.5 * progress**2
    return math.ceil(config.replay_updates * ramp * min(max(stretch, 1), MAX_STRETCH))


class Candidates(Algorithm):
    """What the default learner needs of an algorithm: the guide writes `algo.samples` hints for each task."""

    config: GrpoConfig

    def decide(self, speak_probability: float, rng: random.Random) -> list[bool]:
        return [True] * self.config.samples


class TableLearner:
    """All ranks call each method together. `recollection` is None but on rank 0, which tells the others."""

    def __init__(
        self,
        config: GrpoConfig,
        engine: DdpEngine,
        experience: Experience,
        ranks: Ranks,
        recollection: Recollection | None,
    ) -> None:
        self._config = config
        self._engine = engine
        self._guide = engine.guide
        self._experience = experience
        self._ranks = ranks
        self._recollection_on_main = recollection
        self._seed = experience.scheduler.seed
        training_tasks = len(experience.scheduler.suite.task_ids("train"))
        widening = min(max(config.tasks_per_step // training_tasks, 1), MAX_WIDENING)
        self._group_size = config.group_size * widening
        self._steps_to_draw_all = DRAWS_OF_A_TASK * math.ceil(training_tasks / config.tasks_per_step)
        self._fitting_goals: dict[str, bool] = {}

    def doubts(self, task_ids: Sequence[str], seed: int) -> dict[str, float]:
        """What more episodes might gain on each of those tasks that has been played, or that cannot be."""

        def read() -> dict[str, float]:
            valuer = self._recollection.valuer
            wanted = set(task_ids)
            latest = {situation.task_id: situation for situation, _ in valuer.evidence.played}
            groups = valuer.groups([situation for task_id, situation in latest.items() if task_id in wanted])
            generator = torch.Generator().manual_seed(seed)
            log = self._recollection.log
            unplayable = wanted if log.step >= self._steps_to_draw_all else wanted & log.drawn_tasks
            doubts = dict.fromkeys(unplayable, 0.0)  # or tasks that always fault would be drawn ever more often
            return doubts | {group.situation.task_id: group.doubt(generator) for group in groups}

        return self._from_main(read)

    def choose(self, written: Plan, step: int) -> Plan:
        """What to play on these tasks, from the hints that the guide has just written and their other candidates."""
        situations = [situation_of(group.context) for group, _ in written]
        samples = [{sample.text: sample for sample in own if sample and sample.text} for _, own in written]
        searched = self._searched(written, situations)

        def read() -> list[list[str | None]]:
            new_hints = {
                situation: [*own, *searched.get(situation, ())]
                for situation, own in zip(situations, samples, strict=True)
            }
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "choices", step))
            groups = self._recollection.valuer.groups(situations, new_hints)
            # A deterministic agent would only fail in the same way again, and the budget would go unspent.
            failed = self._failed_choices() if self._experience.scheduler.rollout.deterministic else {}
            return [
                group.worth_playing(self._group_size, generator, failed.get(group.situation, ())) for group in groups
            ]

        return [
            (group, [own.get(hint) or self._as_sample(hint) if hint else None for hint in hints])
            for (group, _), own, hints in zip(written, samples, self._from_main(read), strict=True)
        ]

    def update(self, step: int, progress: float, step_cost: float) -> dict[str, float]:
        """Takes optimiser steps on the groups of some situations, as many as `updates_in_step` says."""
        config = self._config
        updates = updates_in_step(config, progress, step_cost)
        lessons = self._from_main(lambda: self._lessons(step, updates * config.replay_batch_size))
        losses = []
        norms = []
        with timed("Stage 2 updates"):
            for first in range(0, len(lessons), config.replay_batch_size):
                batch = lessons[first : first + config.replay_batch_size]
                losses.append(self._engine.backward_with_loss(content_loss_terms(self._engine, batch)))
                norms.append(self._engine.step(config.learning_rate * config.rate_share(progress)))
        if not norms:
            return {}
        return {**self._engine.sum_over_ranks({"content_loss": fmean(losses)}), "grad_norm": fmean(norms)}

    def fit_decision(self, step: int) -> list[Trial]:
        """Fits the decision head to what the guide's own hints gain. Returns how such a head does on unseen tasks."""
        config = self._config
        situations = self._from_main(lambda: self._played_situations(step))
        if not situations:
            return []
        features, hints = self._experience.greedy_hints([situation.shown for situation in situations])

        def read() -> tuple[Tensor, list[Trial]]:
            valuer = self._recollection.valuer
            gains, variances = valuer.gains(situations, hints)
            length_costs = torch.tensor([valuer.length_cost(hint) for hint in hints])
            net_gains = (gains - length_costs) / valuer.critic.reward_range
            prices = config.hint_price * torch.tensor([self._recollection.hint_share(hint) for hint in hints])
            probabilities = held_out_probabilities(features, net_gains, config.fit_penalty)
            return net_gains, list(map(Trial, probabilities.tolist(), (gains - prices).tolist(), variances.tolist()))

        net_gains, trials = self._from_main(read)
        fit_decision(self._guide.head, features, net_gains, config.fit_penalty)
        return trials

    @property
    def _recollection(self) -> Recollection:
        assert self._recollection_on_main
        return self._recollection_on_main

    def _from_main(self, read: Callable[[], T]) -> T:
        with timed("the critic"):
            return self._ranks.from_main(read)

    def _searched(self, written: Plan, situations: Sequence[Situation]) -> dict[Situation, list[str]]:
        """A guide is sure of its mistakes too. Where all its hints are failed or misplaced, a search finds more."""

        def read_stuck() -> list[int]:
            solved = self._solved_situations()
            failed = self._failed_choices()
            is_misplaced = self._recollection.valuer.grounding.is_misplaced
            texts = [
                {sample.text for sample in samples if sample and not is_misplaced(situation, sample.text)}
                for situation, (_, samples) in zip(situations, written, strict=True)
            ]
            return [
                place
                for place, situation in enumerate(situations)
                if situation not in solved and texts[place] <= failed.get(situation, set())
            ]

        stuck = self._from_main(read_stuck) if self._config.search else []
        likeliest = self._experience.likeliest([written[place][0].context for place in stuck]) if stuck else []
        return {situations[place]: hints for place, hints in zip(stuck, likeliest, strict=True)}

    def _solved_situations(self) -> set[Situation]:
        return {played.situation for played in self._recollection.log.played.values() if played.success}

    def _failed_choices(self) -> dict[Situation, set[str | None]]:
        """What has been played in each situation that nothing has solved yet."""
        solved = self._solved_situations()
        failed = defaultdict[Situation, set[str | None]](set)
        for played in self._recollection.log.played.values():
            if played.situation not in solved:
                failed[played.situation].add(played.hint)
        return failed

    def _as_sample(self, hint: str) -> Sample:
        token_ids = self._guide.prompt.encode_hint(self._guide.tokenizer, hint)
        is_cut_off = token_ids[-1] != self._guide.tokenizer.eos_token_id
        return Sample(tuple(token_ids), (), hint, is_cut_off, torch.empty(0))

    def _lessons(self, step: int, count: int) -> list[Lesson]:
        """Up to `count` of them, from a shuffled pool of situations. Each is drawn by its gate and soundness."""
        situations = self._teachable_situations()
        seed = derive_seed(self._seed, "replay", step)
        rng = random.Random(seed)
        epochs = (rng.sample(situations, len(situations)) for _ in range(POOL_FACTOR * count))
        pool = list(islice(chain.from_iterable(epochs), POOL_FACTOR * count))
        if self._config.imitate_only:
            targets = self._winning_targets()
            priorities = dict.fromkeys(targets, 1.0)
        else:
            groups = self._recollection.valuer.groups(list(dict.fromkeys(pool)))
            targets = {group.situation: group.targets() for group in groups}
            priorities = {group.situation: group.gate() * group.soundness() for group in groups}
        pool = [situation for situation in pool if targets.get(situation)]
        if not pool:
            return []
        weights = torch.tensor([priorities[situation] for situation in pool])
        kept = torch.multinomial(weights, min(count, len(pool)), generator=torch.Generator().manual_seed(seed))
        return [Lesson(pool[place], targets[pool[place]]) for place in sorted(kept.tolist())]

    def _winning_targets(self) -> dict[Situation, dict[str, float]]:
        hints = defaultdict[Situation, list[str]](list)
        entries = self._recollection.winning_hints()
        for entry, situations in zip(entries, self._recollection.situations_of(entries), strict=True):
            hints[situations[0]].append(entry.hint)
        return {situation: dict.fromkeys(own, 1 / len(set(own))) for situation, own in hints.items()}

    def _played_situations(self, step: int) -> list[Situation]:
        """Some of those that have had episodes, for the decision head."""
        played = {situation for situation, _ in self._recollection.valuer.evidence.played}
        situations = [situation for situation in self._teachable_situations() if situation in played]
        rng = random.Random(derive_seed(self._seed, "decisions", step))
        return rng.sample(situations, min(DECISION_SITUATIONS, len(situations)))

    def _teachable_situations(self) -> list[Situation]:
        """Those that the guide can be shown again. The collection keeps no screenshots."""
        guide = self._guide
        evidence = self._recollection.valuer.evidence
        situations = list(evidence.situations.values())
        if guide.vision and any(situation.screenshot for situation in situations):
            in_stage_two = {played.situation for played in self._recollection.log.played.values() if played.step}
            situations = [situation for situation in situations if situation.screenshot or situation in in_stage_two]
        for goal in {situation.goal for situation in situations} - self._fitting_goals.keys():
            self._fitting_goals[goal] = guide.prompt.fits(guide.tokenizer, goal)
        return [situation for situation in situations if self._fitting_goals[situation.goal]]
