"""The keys by which work is reused."""

import re
from collections.abc import Mapping
from dataclasses import asdict

from mempi.runtime.identity import identity
from mempi.utils.seeding import digest
from mempi_configs.schema import RunConfig

# These say which tasks there are, or what a run does with them, and not how one of them is played.
NOT_OF_EPISODES = re.compile(r"(env|mix\.[^.]+)\.(weight|collect_source|guide_tokens|screen)|env\.tasks")


def world_key(config: RunConfig, sources: Mapping[str, str], agent: str = "agent") -> str:
    """A hash of all that shapes the episode of one task with one hint: the agent, the environment and the seed.

    It leaves out the list of tasks, so that added tasks keep the old ones' episodes, and when a memory is asked again
    (`rollout.ask_*`). `agent` is "agent" or "eval_agent"; a run that has no `eval_agent` has one key for both.
    """
    agent = agent if getattr(config, agent, None) else "agent"
    whole = asdict(config)
    options = identity({"env": whole["env"], "mix": whole["mix"], "agent": whole[agent]})
    world_sources = {key: value for key, value in sources.items() if key.split(".")[0] in ("env", "mix", agent)}
    return digest(
        {key: value for key, value in options.items() if not NOT_OF_EPISODES.fullmatch(key)},
        {key.removeprefix("eval_"): value for key, value in world_sources.items() if key != "env.tasks"},
        config.rollout.max_steps,
        config.seed,
    )[:12]
