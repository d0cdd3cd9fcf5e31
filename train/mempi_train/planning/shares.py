"""How a budget of episodes is shared among a run's stages. The dry run and the run itself both ask here."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mempi.errors import BudgetError
from mempi.memory.base import BaseMemory
from mempi.types import Memory
from mempi.utils.hooks import with_defaults
from mempi_configs.schema import AlgoConfig, TrainConfig
from mempi_eval.episode_needs import episodes_to_test, margin_for_retries
from mempi_eval.evaluator import needs_bank
from mempi_train.rl.allowance import smallest_step, validation_cost

# Of the episodes for learning, at most; what collection leaves goes to Stage 2. The default learner goes on collecting.
COLLECTION_SHARE = 0.5
COLLECTION_SHARE_WITH_HINDSIGHT = 0.25
VALIDATION_SHARE = 0.25  # of Stage 2's episodes, at most
MIN_COLLECTION = 16
MIN_VALIDATION_TASKS = 4
STAGE_ONE_RECIPES = 6  # that distill.search tries, with three kinds of hint


@dataclass(frozen=True)
class Needs:
    """What a run would play at most if it had no budget."""

    collection: int
    training_tasks: int
    validation_tasks: int
    comparison: int  # with what the baselines play while they are fitted
    controls: int  # how many baselines play as many episodes as Stage 2 does


@dataclass(frozen=True)
class Shares:
    """A budget's episodes, by stage. What an earlier stage leaves goes to Stage 2."""

    collection: int
    stage_one: int
    stage_two: int  # with its validations
    validation_tasks: int
    controls: int
    comparison: int

    @property
    def total(self) -> int:
        """Of all the stages."""
        return self.collection + self.stage_one + self.stage_two + self.controls + self.comparison

    def describe(self) -> str:
        """The plan, as the run and the dry run say it."""
        return ", ".join(self._parts())

    def _parts(self) -> Iterator[str]:
        if self.collection:
            yield f"up to {self.collection:,} for collection"
        if self.stage_one:
            yield f"{self.stage_one:,} to choose Stage 1's recipe"
        if self.stage_two:
            yield f"{self.stage_two:,} for Stage 2, which validates on {self.validation_tasks:,} tasks"
        if self.controls:
            yield f"{self.controls:,} for the controls that match Stage 2"
        yield f"{self.comparison:,} for the comparison" if self.comparison else "none for a comparison"


def compared_names(config: TrainConfig) -> list[str]:
    """The memories that a training run compares. One without a Stage 1 has no such guide to compare."""
    has_stage_one = config.distill.enabled or config.guide.checkpoint
    return [name for name in config.compared if name != "distilled" or has_stage_one]


def needs_collection(config: TrainConfig, memories: Mapping[str, Memory]) -> bool:
    """Whether the guide or a baseline will need a bank from the training tasks."""
    for_baselines = any(needs_bank(memory) for _, memory in _compared(config, memories))
    return config.explores and (config.trains_on_bank or config.stop_after == "bank" or for_baselines)


def needs_of(
    config: TrainConfig, sizes: Mapping[str, int], memories: Mapping[str, Memory], collects: bool, paid: int = 0
) -> Needs:
    """`sizes` has the number of tasks in each split. `paid` episodes of the comparison are in the table already."""
    comparison = 0
    controls = 0
    for name, memory in _compared(config, memories):
        comparison += episodes_to_test(config.compare, name, sizes[config.split])
        to_fit = memory.episodes_to_fit(sizes["train"], sizes["validation"], config.compare.attempts_for(name))
        if to_fit is None:
            controls += 1
        else:
            comparison += to_fit
    comparison = max(comparison - paid, 0)
    collection = sizes["train"] * config.collect.tries if collects else 0
    return Needs(collection, sizes["train"], sizes["validation"], comparison + margin_for_retries(comparison), controls)


def _compared(config: TrainConfig, memories: Mapping[str, Memory]) -> list[tuple[str, BaseMemory]]:
    if config.stop_after:
        return []
    return [(name, with_defaults(memory, BaseMemory)) for name, memory in memories.items()]


def allowed_steps(config: TrainConfig, training_tasks: int) -> int:
    """`algo.steps`. If the user has left that to `spending.max_episodes`, as many as the cheapest steps would fill."""
    algo = config.algo
    is_left_to_budget = algo.steps == AlgoConfig.steps and not config.gives("algo.steps")
    if config.spending.max_episodes is None or not is_left_to_budget:
        return algo.steps
    # One bare episode and one hint for each task. The default learner plays only one, or takes a known one for free.
    cheapest_step = _tasks_in_a_step(algo, training_tasks) * (1 if algo.learns_from_table else min(algo.group_size, 2))
    return max(config.spending.max_episodes // cheapest_step, 1)


def share(config: TrainConfig, needs: Needs, episodes: int) -> Shares:
    """Keeps back what the comparison needs, and divides the rest."""
    algo = config.algo
    learning = max(episodes - needs.comparison, 0)
    has_stage_two = bool(algo.steps) and not config.stop_after
    recipes = STAGE_ONE_RECIPES if config.distill.search and config.stop_after != "bank" else 0
    has_later_costs = has_stage_two or recipes or config.spending.max_cost or config.spending.max_tokens
    least_for_the_guide = _least_stage_two(config, min(needs.validation_tasks, MIN_VALIDATION_TASKS))
    bank_grows = has_stage_two and algo.learns_from_table and config.trains_on_bank  # one for baselines alone does not
    collection_share = COLLECTION_SHARE_WITH_HINDSIGHT if bank_grows else COLLECTION_SHARE
    most_for_collection = learning * collection_share if has_later_costs else learning
    left_by_the_rest = max(learning - (1 + needs.controls) * least_for_the_guide, 0)
    collection = int(min(needs.collection, most_for_collection, left_by_the_rest))
    for_the_guide = (learning - collection) // (1 + needs.controls)

    # Each validation task is played bare once, and then with the hints of each guide that is validated.
    plays_of_a_task = recipes
    steps = allowed_steps(config, needs.training_tasks)
    if has_stage_two:
        likely_steps = min(steps, math.ceil(for_the_guide / _likely_step(algo, needs.training_tasks)))
        plays_of_a_task += _validating(config, 1, likely_steps)
    for_validation = for_the_guide * VALIDATION_SHARE if has_stage_two else for_the_guide
    affordable_tasks = int(for_validation // plays_of_a_task) if plays_of_a_task else needs.validation_tasks
    validation_tasks = min(needs.validation_tasks, max(affordable_tasks, MIN_VALIDATION_TASKS))

    stage_one = recipes * validation_tasks
    stage_two = 0
    if has_stage_two:
        episodes_of_a_task = algo.group_size + _asks_later(config)  # with its trunk
        unbudgeted = steps * algo.tasks_per_step * episodes_of_a_task + _validating(config, validation_tasks, steps)
        stage_two = min(for_the_guide - stage_one, unbudgeted)
    return Shares(collection, stage_one, stage_two, validation_tasks, needs.controls * stage_two, needs.comparison)


def is_of_use(config: TrainConfig, needs: Needs, episodes: int) -> bool:
    """Whether the episodes pay for a small bank, for one validated step of Stage 2, and for the comparison."""
    shares = share(config, needs, episodes)
    return (
        shares.total <= episodes
        and shares.collection >= min(needs.collection, MIN_COLLECTION)
        and shares.stage_two >= _least_stage_two(config, shares.validation_tasks)
    )


def least_useful(config: TrainConfig, needs: Needs) -> int:
    """The smallest budget that `is_of_use`."""
    return bisect_left(range(2**40), True, key=lambda episodes: is_of_use(config, needs, episodes))


def too_small(config: TrainConfig, left: int, least: int, comparison: int, spent: int = 0) -> BudgetError:
    """The refusal of a budget, with the ways forward. `spent` episodes are in the folder already."""
    spending = config.spending
    is_in_episodes = spending.max_episodes is not None and spending.max_episodes - spent < least
    if is_in_episodes:
        cause = f"spending.max_episodes={spending.max_episodes} is too small"
        way_forward = f"Give at least {spent + least}"
    else:
        cause = "the cap on tokens or cost is too small"
        way_forward = "Raise it under spending"
    already = f"{spent:,} have been paid for, and " if spent else ""
    message = f"{cause}: {already}it leaves {left:,} episodes where the run needs {least:,}. {way_forward}"
    if comparison:
        message += (
            f". The comparison takes {comparison:,} of them; fewer memories or max_tasks.{config.split} make that "
            "less, and memories=[] gives all to learning"
        )
    return BudgetError(message)


def _least_stage_two(config: TrainConfig, validation_tasks: int) -> int:
    """The smallest step that is taken, between two validations."""
    algo = config.algo
    if not algo.steps or config.stop_after:
        return 0
    return smallest_step(algo, _asks_later(config)) + _validating(config, validation_tasks, steps=1)


def _validating(config: TrainConfig, tasks: int, steps: int) -> int:
    """The tasks' bare episodes, and the validations from step 0 to the last."""
    validations = 1 + math.ceil(steps / config.algo.validate_every)
    return tasks + validations * validation_cost(tasks, _asks_later(config))


def _asks_later(config: TrainConfig) -> bool:
    return bool(config.rollout.ask_every or config.rollout.ask_after_error)


def _tasks_in_a_step(algo: AlgoConfig, training_tasks: int) -> int:
    """The default learner's step is smaller where tasks are few. The floor bounds the steps that a budget buys."""
    if not algo.learns_from_table:
        return algo.tasks_per_step
    return max(min(algo.tasks_per_step, training_tasks), algo.tasks_per_step // 4)


def _likely_step(algo: AlgoConfig, training_tasks: int) -> int:
    """A step's episodes, if about half of the hints repeat another."""
    tasks = _tasks_in_a_step(algo, training_tasks)
    branches = tasks * algo.group_size
    return max(branches // 2, tasks) if algo.share_repeats else branches
