"""Which options make a run what it is. Folders and shared stages are named by these, and by no others."""

import re
from collections.abc import Mapping
from typing import Any

from mempi.utils.secrets import HIDDEN, hide_secrets_in

# Where things are kept, how fast they go and when they stop change no result. These are the ends of dotted keys.
INCIDENTAL = (
    *("output_dir", "stage_dir", "stop_after", "spending.max_cost", "spending.max_tokens", "agent.cache"),
    *("eval_agent.cache", "rollout.batch_size", "remember_steps", "prefix_cache_mib"),
    *("workers", "python", "timeout", "browser", "retries", "max_fault_share", "api_key_env", "backoff_seconds"),
    *("concurrency", "requests_per_minute", "tokens_per_minute", "input_price", "output_price", "token_price"),
    *("rollout.executor", "rollout.ray_address"),
)
INCIDENTAL_SWITCHES = ("keep_work", "fresh", "pilot")
INCIDENTAL_GROUPS = ("logger.", "distributed.", "checkpoints.", "sampler.", "dry_run", "callbacks.")
# What each newer option was for a run from before it existed, by the end of its dotted key. At that value it is no
# part of a run's identity.
ADDED: dict[str, Any] = {
    "corrupt_bank": 0.0,
    "algo.abstain_every": 1,
    "agent.length_penalty": 0.0,
    "eval_agent.length_penalty": 0.0,
    "algo._target_": None,
    "algo.hint_price": 0.0,
    "algo.max_staleness": 0,
    "algo.fit_decision": True,
    # A run from before these three goes on with them.
    "algo.share_repeats": True,
    "algo.search": True,
    "algo.self_imitation_weight": 0.3,
    "env.agent_games": 0,
    "hinter.skip": None,
    "distill.search": False,
    "distill.hint_kind": None,
    "collect.preset": "auto",
    "collect.task_pattern": None,
    "collect.held_out": "refuse",
    "collect.judge": None,
    **{f"collect.fields.{name}": None for name in ("records", "conversation", "messages", "task", "task_id")},
    **{f"collect.fields.{name}": None for name in ("success", "reward", "status")},
    # These two shape only a conversation's hints. A run that has its bank keeps it, so their defaults let it resume.
    "hinter.verbatim": False,
    "hinter.max_system_chars": 8000,
    "thinking_tokens": 8192,
    "env.success_reward": None,
    "memory.memory_r1.writes": None,
    "memory.memory_r1.max_tokens": 64,
    "short_prompt": False,  # Mem0's, under any name
    "send": [],
    **dict.fromkeys(("sees_frames", "hands_back", "fit_by_trigger"), False),  # PEAM's, under any name
    "server.program": None,
}
# Incidental for these classes alone: a user's option of the same name is not.
INCIDENTAL_BY_TARGET = {
    "mempi_envs.web.webarena.Webarena": "replicas",
    "mempi_envs.text.alfworld.Alfworld": "cache_dir",
}
VERBATIM = re.compile(r"\b(options|extra_body)\.")  # under these, the names are the user's own
SECRET = re.compile(r"(api[_-]?key|secret|password|(^|[_-])token|authorization)$", re.IGNORECASE)


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as it may be stored or sent. A key is hidden by its option's name, and within any text or list."""
    return dict(hide_secrets_in(_without_secret_options(config)))


def _without_secret_options(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secret_options(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_secret_options(item, name) for item in value]
    return HIDDEN if isinstance(value, str) and SECRET.search(name) else value


def identity(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The options that shape the results, by dotted key."""
    flat = {}
    for name, value in without_secrets(config).items():
        flat.update(identity(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value})
    if incidental := INCIDENTAL_BY_TARGET.get(str(config.get("_target_"))):
        flat.pop(f"{prefix}{incidental}", None)
    endings = tuple(f".{ending}" for ending in INCIDENTAL)
    flat = {key: value for key, value in flat.items() if not key.startswith(INCIDENTAL_GROUPS)}
    flat = {key: value for key, value in flat.items() if key not in INCIDENTAL_SWITCHES}
    flat = {key: value for key, value in flat.items() if not _is_as_before(key, value)}
    return {key: value for key, value in flat.items() if VERBATIM.search(key) or not f".{key}".endswith(endings)}


def values_before(key: str) -> list[Any]:
    """What an option was for a run from before it existed. Empty unless it is one of the newer ones."""
    return [before for ending, before in ADDED.items() if f".{key}".endswith(f".{ending}")]


def _is_as_before(key: str, value: Any) -> bool:
    return value in values_before(key)
