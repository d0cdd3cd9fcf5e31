"""Rough sizes of a run, from its config alone."""

from collections.abc import Iterator, Mapping

from mempi.llm.completions import CHARS_PER_TOKEN
from mempi_configs.schema import TrainConfig
from mempi_train.gpu_estimates import gpu_memory_lines

SYSTEM_PROMPT_TOKENS = 250
TOKENS_A_STEP = 100
REPLY_TOKENS = 80
USUAL_STEPS = 10
SAME_BUDGET = ("expert_iteration", "gepa")  # they play as many episodes as Stage 2
STAGE_ONE_RECIPES = 6  # that distill.search tries, with three kinds of hint


def episode_counts(config: TrainConfig, tasks: Mapping[str, int] | None) -> dict[str, int]:
    """The most that each part of the run plays. `tasks` has the size of each split, if that is known."""
    algo = config.algo
    counts = {"Stage 2": algo.steps * algo.tasks_per_step * algo.group_size}
    if tasks:
        attempts = sum(map(config.compare.attempts_for, config.compared))
        counts["collection"] = 0 if config.bank or config.logs else tasks["train"] * config.collect.tries
        rounds = 2 * (-(-algo.steps // algo.validate_every) + 1) if algo.steps else 0
        counts["validation"] = tasks["validation"] * (rounds + STAGE_ONE_RECIPES * config.distill.search)
        counts["comparison"] = tasks[config.split] * attempts
    if controls := [name for name in config.compared if name in SAME_BUDGET]:
        stage_two = counts["Stage 2"] + counts.get("validation", 0)
        counts["controls"] = sum(config.memory[name].get("episodes") or stage_two for name in controls)
    return counts


def step_limit(config: TrainConfig) -> int:
    """The most steps that an episode takes, or a usual number where the config does not say."""
    return int(config.rollout.max_steps or config.env.get("max_steps") or USUAL_STEPS)


def lines(config: TrainConfig, tasks: Mapping[str, int] | None, start_chars: int) -> Iterator[str]:
    """The estimates, as a dry run prints them."""
    counts = episode_counts(config, tasks)
    total = sum(counts.values())
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    yield f"episodes: at most {total:,} ({parts}), and those that other baselines play as they are fitted"
    if "base_url" in config.agent:
        steps = step_limit(config)
        first = SYSTEM_PROMPT_TOKENS + (start_chars // CHARS_PER_TOKEN or config.env.get("max_tokens", TOKENS_A_STEP))
        read = total * steps * (first + TOKENS_A_STEP * (steps - 1) // 2)
        written = total * steps * REPLY_TOKENS
        cost = (read * config.agent.get("input_price", 0) + written * config.agent.get("output_price", 0)) / 1e6
        priced = f", costing {cost:,.0f}" if cost else ""
        yield f"API tokens: about {read:,} in and {written:,} out{priced}, if every episode takes {steps} steps"
        for name, needed in (("max_cost", cost), ("max_tokens", read + written)):
            if (cap := getattr(config.spending, name)) and needed > cap:
                yield f"that is above spending.{name}={cap:g}, so the run may stop early; raise the cap to go on"
    yield from gpu_memory_lines(config)
