"""Brings what earlier releases stored to today's shape, once, as it is read. Nothing here writes a file.

When you add an option, list here the value that gives what runs did before it. When you move or rename a class that a
`_target_` names, list its old name.
"""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

RENAMED_TARGETS = {
    "mempi.agents.endpoint.Endpoint": "mempi.llm.endpoint.Endpoint",
    "mempi.agents.local_model.LocalModel": "mempi.llm.local_model.LocalModel",
    "mempi.bank.quoting.QuotingHinter": "mempi.bank.hinters.quoting.QuotingHinter",
    "mempi.bank.reflecting.LlmHinter": "mempi.bank.hinters.reflecting.LlmHinter",
    "mempi.memory.mem0.Mem0": "mempi.memory.mem0.memory.Mem0",
    "mempi.memory.memory_r1.MemoryR1": "mempi.memory.memory_r1.memory.MemoryR1",
    "mempi_eval.tracking.Tracker": "mempi.runtime.metrics.Tracker",
}

# Options that were added, with their values for a run from before them. Incidental ones need no entry.
ADDED_TO_RUNS: dict[str, Any] = {
    "mix": {},
    "llm": None,
    "corrupt_bank": 0.0,
    "compare": {},
    "memory_models": {},
    "max_tasks": {},
}
ADDED_TO_GROUPS: dict[str, dict[str, Any]] = {
    "collect": {
        "preset": "auto",
        "task_pattern": None,
        "held_out": "refuse",
        "judge": None,
        "fields": dict.fromkeys(
            ("records", "conversation", "messages", "task", "task_id", "success", "reward", "status")
        ),
    },
    "distill": {"search": False, "hint_kind": None},
    "algo": {
        "_target_": None,
        "hint_price": 0.0,
        "max_staleness": 0,
        "share_repeats": True,  # a run from before it goes on with it
    },
}
# A stored `algo` does not name its algorithm, so each is known by an option that it alone has always had.
ADDED_TO_ALGORITHMS: dict[str, dict[str, Any]] = {
    "decision_floor": {"fit_decision": True},  # PPO
}
# What `algo` had before the default learner read the whole table. An unfinished run goes on under today's learner.
REMOVED_FROM_ALGO = ("focus", "search", "self_imitation_weight", "waive_length_on_failure", "abstain_every")
ADDED_WITH_TABLE_LEARNER = (
    "hindsight",
    "on_policy",
    "samples",
    "replay_updates",
    "replay_batch_size",
    "imitate_only",
    "replayed_tasks",
)
DEFAULTS_BEFORE_TABLE_LEARNER = {"tasks_per_step": 8, "group_size": 8, "learning_rate": 3e-4}
THINKING = {"thinking_tokens": 8192}
ADDED_TO_CLASSES: dict[str, dict[str, Any]] = {  # by today's name
    "mempi.llm.endpoint.Endpoint": THINKING,
    "mempi.llm.local_model.LocalModel": THINKING,
    "mempi.agents.local.LocalAgent": {**THINKING, "length_penalty": 0.0},
    "mempi.agents.react.ReactAgent": {**THINKING, "past_action_lists": False},
    # These shape only a conversation's hints. A run that has its bank keeps it, so today's defaults let it resume.
    "mempi.bank.hinters.quoting.QuotingHinter": {"skip": None, "verbatim": False},
    "mempi.bank.hinters.reflecting.LlmHinter": {"verbatim": False, "max_system_chars": 8000},
    "mempi.memory.mem0.memory.Mem0": {"short_prompt": False},
    "mempi.memory.memory_r1.memory.MemoryR1": {"writes": None, "max_tokens": 64},
    "mempi.memory.peam.memory.Peam": {"sees_frames": False, "hands_back": False, "fit_by_trigger": False},
    "mempi_envs.external.GymSuite": {"success_reward": None},
    "mempi_envs.openenv_server.OpenEnvSuite": {"success_reward": None},
    "mempi_envs.terminal.mariadb.Server": {"program": None},
    "mempi_envs.text.alfworld.Alfworld": {"agent_games": 0},
}

REMOVED_TENSORS = ("failure_rates", "task_sampler/failure_rates", "abstain_sums")
ADDED_TO_PROGRESS: dict[str, Any] = {
    "best_outcome": [],
    "being_validated": [],
    "budget_ended_at": None,
    "caps": [],
    "trials": {},
    "leader": {},
}

ADDED_TO_RESULTS: dict[str, Any] = {"seed": 0, "usage": {}, "notes": []}
ADDED_TO_MEMORY_STATES: dict[str, dict[str, Any]] = {  # by the name of the class
    "Consolidating": {"observed": 0},
    "Peam": {"sees_frames": False, "triggered": [], "failed": {}},
}


def migrated_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's `config.yaml`, with today's names and every option that shapes a result."""
    config = _with_defaults(_with_todays_classes(dict(stored)), ADDED_TO_RUNS)
    for group, added in ADDED_TO_GROUPS.items():
        if isinstance(config.get(group), dict):
            config[group] = _with_defaults(config[group], added)
    for mark, added in ADDED_TO_ALGORITHMS.items():
        if isinstance(config.get("algo"), dict) and mark in config["algo"]:
            config["algo"] = _with_defaults(config["algo"], added)
    return config


def predates_table_learner(stored: Mapping[str, Any]) -> bool:
    """Whether a run's `config.yaml` is from a release whose every algorithm was on-policy."""
    return isinstance(stored.get("algo"), dict) and "hindsight" not in stored["algo"]


def superseded_options(stored: Mapping[str, Any], defaults_in_use: Collection[str]) -> set[str]:
    """The dotted keys at which the same command gives other options today than it gave that run.

    `defaults_in_use` names the options of `algo` that today's command has left at their defaults.
    """
    if not predates_table_learner(stored):
        return set()
    were_defaults = [name for name, old in DEFAULTS_BEFORE_TABLE_LEARNER.items() if stored["algo"].get(name) == old]
    changed_defaults = [name for name in were_defaults if name in defaults_in_use]
    return {f"algo.{name}" for name in (*REMOVED_FROM_ALGO, *ADDED_WITH_TABLE_LEARNER, *changed_defaults)}


def migrated_progress(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `trainer.json`."""
    return _with_defaults(stored, ADDED_TO_PROGRESS)


def migrated_results(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A comparison's `results.json`."""
    return _with_defaults(stored, ADDED_TO_RESULTS)


def migrated_trainer_tensors(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `trainer.safetensors`."""
    return {name: tensor for name, tensor in stored.items() if name not in REMOVED_TENSORS}


def migrated_memory(stored: Mapping[str, Any], reader: type) -> dict[str, Any]:
    """A baseline's `memory.json`, whose `kind` is the name of its class. `reader` is the class that opens it."""
    renamed = {old.rpartition(".")[2]: new.rpartition(".")[2] for old, new in RENAMED_TARGETS.items()}
    kind = renamed.get(str(stored.get("kind")), str(stored.get("kind")))
    record = {**stored, "kind": kind}
    if isinstance(record.get("state"), dict):
        for base in reader.__mro__:
            record["state"] = _with_defaults(record["state"], ADDED_TO_MEMORY_STATES.get(base.__name__, {}))
    return record


def _with_todays_classes(node: Any) -> Any:
    """Renames each plug-in in the tree, and adds its newer options."""
    if not isinstance(node, dict):
        return node
    node = {name: _with_todays_classes(value) for name, value in node.items()}
    if not isinstance(target := node.get("_target_"), str):
        return node
    target = RENAMED_TARGETS.get(target, target)
    return _with_defaults({**node, "_target_": target}, ADDED_TO_CLASSES.get(target, {}))


def _with_defaults(record: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {**record, **{name: deepcopy(value) for name, value in defaults.items() if name not in record}}
