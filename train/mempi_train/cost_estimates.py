"""Rough sizes of a run, from its config alone."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mempi.llm.completions import CHARS_PER_TOKEN
from mempi_configs.schema import TrainConfig
from mempi_eval.episode_needs import episodes_to_test
from mempi_train.gpu_estimates import gpu_memory_lines
from mempi_train.planning.shares import STAGE_ONE_RECIPES

SYSTEM_PROMPT_TOKENS = 250
TOKENS_A_STEP = 100
REPLY_TOKENS = 80
USUAL_STEPS = 10
SAME_BUDGET = ("expert_iteration", "gepa")  # they play as many episodes as Stage 2


def episode_counts(config: TrainConfig, tasks: Mapping[str, int] | None) -> dict[str, int]:
    """The most that each part of a run without a budget plays. `tasks` has the size of each split, if that is known."""
    algo = config.algo
    counts = {"Stage 2": algo.steps * algo.tasks_per_step * algo.group_size}
    if tasks:
        counts["collection"] = tasks["train"] * config.collect.tries if config.explores else 0
        # Each validation task is played bare once, and then with the hints of each guide.
        plays = 2 + math.ceil(algo.steps / algo.validate_every) if algo.steps else 0
        counts["validation"] = tasks["validation"] * (plays + STAGE_ONE_RECIPES * config.distill.search)
        test_tasks = tasks[config.split]
        counts["comparison"] = sum(episodes_to_test(config.compare, name, test_tasks) for name in config.compared)
    if controls := [name for name in config.compared if name in SAME_BUDGET]:
        stage_two = counts["Stage 2"] + counts.get("validation", 0)
        counts["controls"] = sum(config.memory[name].get("episodes") or stage_two for name in controls)
    return counts


def step_limit(config: TrainConfig) -> int:
    """The most steps that an episode takes, or a usual number where the config does not say."""
    return int(config.rollout.max_steps or config.env.get("max_steps") or USUAL_STEPS)


class EpisodeUse(NamedTuple):
    """What one episode is expected to use at the agent's endpoint."""

    read: int
    written: int
    cost: float


def episode_use(config: TrainConfig, start_chars: int) -> EpisodeUse | None:
    """If it takes every step that it may. None unless the agent is the built-in one for an endpoint."""
    if "base_url" not in config.agent:
        return None
    steps = step_limit(config)
    first = SYSTEM_PROMPT_TOKENS + (start_chars // CHARS_PER_TOKEN or config.env.get("max_tokens", TOKENS_A_STEP))
    read = steps * (first + TOKENS_A_STEP * (steps - 1) // 2)
    written = steps * REPLY_TOKENS
    cost = (read * config.agent.get("input_price", 0) + written * config.agent.get("output_price", 0)) / 1e6
    return EpisodeUse(read, written, cost)


def episodes_within_caps(config: TrainConfig, use: EpisodeUse | None) -> int | None:
    """How many episodes `spending` pays for. None where it sets no limit that can be told beforehand."""
    spending = config.spending
    limits: list[float] = [spending.max_episodes] if spending.max_episodes else []
    if use and spending.max_tokens:
        limits.append(spending.max_tokens / (use.read + use.written))
    if use and use.cost and spending.max_cost:
        limits.append(spending.max_cost / use.cost)
    return int(min(limits)) if limits else None


def lines(
    config: TrainConfig, counts: Mapping[str, int], budgeted: int | None, use: EpisodeUse | None
) -> Iterator[str]:
    """The estimates, as a dry run prints them. `budgeted` is what the plan comes to, in a run that has one."""
    total = sum(counts.values()) if budgeted is None else budgeted
    if budgeted is None:
        parts = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        yield f"episodes: at most {total:,} ({parts}), and those that other baselines play as they are fitted"
    else:
        yield f"episodes: at most {total:,}"
    if use:
        priced = f", costing {total * use.cost:,.2f}" if use.cost else ""
        tokens = f"about {total * use.read:,} in and {total * use.written:,} out"
        yield f"API tokens: {tokens}{priced}, if every episode takes {step_limit(config)} steps"
    elif price := config.env.get("token_price"):
        yield f"cost: {total * price / 1000:,.2f} for every 1,000 tokens in an episode, which pilot=true measures"
    if config.spending.max_cost or config.spending.max_tokens:
        yield "the run turns the cap on tokens or cost into episodes by what its first ones use, and plans by that"
    yield from gpu_memory_lines(config)
