"""`run=…` is compared as it was trained: every option that the user leaves open is taken from the run."""

import logging
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mempi.errors import require
from mempi.runtime.run_folder import BANK, CONFIG, read_config, read_sources
from mempi.runtime.training_record import EXPORTED, STAGE_ONE, TrainingRecord
from mempi_configs.builders.rollouts import check_own_loop
from mempi_configs.compose import load_config
from mempi_configs.fingerprints import world_sources
from mempi_configs.keys import differences, leaves
from mempi_configs.plugins import Passed, is_own_loop
from mempi_configs.schema import ALL, EvalConfig, TrainConfig
from mempi_eval.memories import takes_llm
from mempi_eval.run_trust import obstacles

log = logging.getLogger(__name__)

EPISODE_RULES = ("max_steps", "ask_every", "ask_after_error")
FITTING_SPLITS = ("train", "validation")
FINGERPRINTED = {"env.run", "env.tasks"}  # the same function or tasks may be named in several ways
# The default memories that read something of the run's, which a run that stopped early lacks.
READS = {"retrieval": BANK, "distilled": STAGE_ONE, "mempi": EXPORTED, "mempi_forced": EXPORTED}


def in_runs_world(config: EvalConfig) -> EvalConfig:
    """The config with the run's world, seed, memories and rules of comparison, wherever the user has chosen none.

    Where an option cannot be taken from the run, it stops and asks for it. It never plays a default in its place.
    """
    stored = _stored(config)
    if not stored:
        return config
    run = _StoredRun(config, stored, _chosen_keys(config, stored))
    adopted = copy(config)
    adopted.seed = run.option("seed", config.seed)
    adopted.tokenizer = run.option("tokenizer", config.tokenizer)
    _take_world(adopted, run)
    _take_comparison(adopted, run)
    before, after = asdict(config), asdict(adopted)
    if taken := [name for name in after if after[name] != before[name]]:
        log.info("taking %s from %s", ", ".join(taken), config.run)
    return adopted


def world_notes(config: EvalConfig, sources: Mapping[str, str] | None = None) -> list[str]:
    """Says, in the log and for the table, where the user has chosen another world than the run's.

    `sources` are the fingerprints of the user's code as it is now.
    """
    stored = _stored(config)
    keys = [*_other_options(config, stored), *_other_code(config, sources or {})] if stored else []
    if not keys:
        return []
    keys = list(dict.fromkeys(keys))
    named = ", ".join(keys[:4]) + (" and more" if len(keys) > 4 else "")
    note = f"The run was trained with other settings than these tasks are played with ({named}); {CONFIG} has its own."
    log.warning(note)
    return [note]


@dataclass
class _StoredRun:
    """A run's stored options, beside the user's config and the dotted keys that they chose in it."""

    config: EvalConfig
    options: dict[str, Any]
    chosen: set[str]

    def option(self, name: str, current: Any) -> Any:
        """The run's value of a top-level option or group, with the user's choices laid over it."""
        return self.overlaid(name, self.options.get(name, current), current)

    def overlaid(self, key: str, stored: Any, current: Any) -> Any:
        """`stored`, but for what the user chose at or under `key`. A plug-in of another class is taken whole."""
        is_same_plugin = (
            isinstance(stored, dict) and isinstance(current, dict) and stored.get("_target_") == current.get("_target_")
        )
        if not is_same_plugin:
            return current if self.chooses_under(key) else stored
        merged = dict(current)
        for name, value in stored.items():
            if name == "device":  # the run's was that of another machine
                continue
            if name in current or not self.chooses_under(f"{key}.{name}"):
                merged[name] = self.overlaid(f"{key}.{name}", value, current.get(name))
        return merged

    def chooses_under(self, key: str) -> bool:
        """Whether the user chose that option, or one inside it."""
        return any(f"{chosen}.".startswith(f"{key}.") for chosen in self.chosen)

    def chooses_whole(self, group: str) -> bool:
        """Whether the user named the plug-in itself, as `agent=openai` does, and not only some of its options."""
        by_experiment = any(key.startswith(f"{group}.") for key in self.chosen - self.config.given)
        return by_experiment or bool({group, f"{group}._target_"} & self.chosen)

    def plugin(self, group: str) -> dict[str, Any]:
        """The run's environment or agent, with the options of it that the user gave."""
        current = getattr(self.config, group)
        node = dict(self.options[group])
        if node.get("_target_") == current.get("_target_"):  # an older run lacks the newer incidental options
            node = current | node
        for name, value in current.items():
            if self.chooses_under(f"{group}.{name}"):
                require(
                    name in node,
                    f"the {group} of {self.config.run} has no option {name}; to use another, give {group}= too",
                )
                node[name] = value
        return node

    def require_trusted(self, key: str, node: Any, way_forward: str) -> None:
        """Stops if something that was taken into `node` must come from the user."""
        for option, reason in obstacles(key, node).items():
            require(
                option in self.chosen,
                f"{option} {reason}, so mempi does not take it from {Path(self.config.run or '', CONFIG)}. "
                f"{way_forward}",
            )


def _stored(config: EvalConfig) -> dict[str, Any]:
    """The run's options that bear on a comparison. Empty without a run."""
    path = Path(config.run or "", CONFIG)
    if not config.run or not path.is_file():
        return {}
    stored = read_config(path)
    # Baselines are fitted on the tasks that the guide had. How many are compared on is the user's choice.
    limited = [split for split in FITTING_SPLITS if split != config.split]
    return {
        **stored,
        "agent": stored.get("eval_agent") or stored["agent"],
        "rollout": {name: value for name, value in stored["rollout"].items() if name in EPISODE_RULES},
        "max_tasks": {split: stored["max_tasks"].get(split) for split in limited},
        "compare": {name: value for name, value in stored["compare"].items() if name != "fitted"},
    }


def _chosen_keys(config: EvalConfig, stored: Mapping[str, Any]) -> set[str]:
    """The keys that the user gave, those that their experiment sets, and the memory options that follow either."""
    stored_values = dict(leaves(stored))
    # With the run's values in place of the user's, whatever follows an option that they changed differs too.
    values = {key: stored_values[key] for key in config.given if key.startswith("memory") and key in stored_values}
    values = {key: value for key, value in values.items() if _is_built_in_option(key, config)}
    if "guide_tokens" in config.env:
        values["env.guide_tokens"] = config.env["guide_tokens"]
    defaults = dict(leaves(asdict(load_config("eval", values={"run": config.run, **values}))))
    changed = {key for key, value in leaves(asdict(config)) if key not in defaults or defaults[key] != value}
    if not config.gives("experiment"):
        changed = {key for key in changed if key.startswith("memory.")}
    return changed | config.given


def _is_built_in_option(key: str, config: EvalConfig) -> bool:
    group, _, rest = key.partition(".")
    is_own_memory = config.gives(f"memory.{rest.partition('.')[0]}._target_")
    return group == "memory_models" or (group == "memory" and not is_own_memory)


def _take_world(adopted: EvalConfig, run: _StoredRun) -> None:
    """The environment, the rules of an episode and the agent."""
    stored_env = run.options["env"]
    is_same_class = adopted.env.get("_target_") == stored_env.get("_target_")
    keeps_env = not run.chooses_whole("env")
    if keeps_env:
        adopted.env = run.plugin("env")
        run.require_trusted("env", adopted.env, _how_to_give_env(stored_env))
        if not run.chooses_under("mix"):
            adopted.mix = run.options["mix"]
            run.require_trusted("mix", adopted.mix, "Give env= and the mix yourself")
    elif is_same_class and is_own_loop(adopted.env):  # it had to be named again, and its other options still hold
        taken = {name: value for name, value in stored_env.items() if not obstacles(f"env.{name}", value)}
        adopted.env = run.overlaid("env", {**taken, "_target_": stored_env["_target_"]}, adopted.env)
    if keeps_env or is_same_class:
        adopted.rollout = replace(adopted.rollout, **run.option("rollout", asdict(adopted.rollout)))
        adopted.max_tasks = replace(adopted.max_tasks, **run.option("max_tasks", asdict(adopted.max_tasks)))
    if is_own_loop(adopted.env):
        check_own_loop(adopted, adopted.given)
        adopted.agent = {}
    elif run.options["agent"] and not run.chooses_whole("agent"):
        adopted.agent = run.plugin("agent")
        run.require_trusted("agent", adopted.agent, "Give agent= with its options, or evaluate() your agent")


def _how_to_give_env(stored_env: Mapping[str, Any]) -> str:
    if stored_env.get("command"):
        return "Read the command there, and give it yourself: env=command env.command=… env.tasks=…"
    if stored_env.get("run"):
        return "Give evaluate() your function and tasks, or give env=function env.run=… env.tasks=…"
    return "Give env= with its options, or evaluate() your env"


def _take_comparison(adopted: EvalConfig, run: _StoredRun) -> None:
    """The memories, their options and models, and the rules that they are compared by."""
    adopted.memory = dict(adopted.memory)
    for name, node in run.options["memory"].items():
        if name in adopted.memory:
            adopted.memory[name] = run.overlaid(f"memory.{name}", node, adopted.memory[name])
        elif not obstacles(f"memory.{name}", node):
            adopted.memory[name] = node
    adopted.memory_models = replace(adopted.memory_models, **run.option("memory_models", asdict(adopted.memory_models)))
    rules = run.option("compare", asdict(adopted.compare))
    for listing in ("baselines", "retrying", "online"):
        rules[listing] = [name for name in rules[listing] if name in (*adopted.memory, ALL)]
    adopted.compare = replace(adopted.compare, **rules)
    if "memories" not in run.chosen:
        passed = [name for name in adopted.memories if isinstance(adopted.memory[name]["_target_"], Passed)]
        adopted.memories = list(dict.fromkeys([*_runs_memories(adopted, run), *passed]))
    adopted.check()
    for name in adopted.compared:
        if adopted.memory[name] != run.config.memory.get(name):
            run.require_trusted(f"memory.{name}", adopted.memory[name], "Give that option yourself")
    if not run.chooses_under("llm") and run.options["llm"]:
        adopted.llm = run.options["llm"]
        if not any(takes_llm(name, adopted.memory[name]) for name in adopted.compared):
            adopted.llm = None
        run.require_trusted("llm", adopted.llm, "Give llm= with its options")


def _runs_memories(adopted: EvalConfig, run: _StoredRun) -> list[str]:
    """Those that the run compared, or else training's default ones, as far as the run has what they read."""
    folder = Path(adopted.run or "")
    names = run.options["memories"] or TrainConfig().memories
    if unknown := [name for name in names if name not in (*adopted.memory, ALL)]:
        log.warning("leaving out %s, which the run's folder cannot supply; pass it again", ", ".join(unknown))
    missing = []
    if TrainingRecord.read(folder):
        missing = [name for name, needed in READS.items() if not (folder / needed).exists()]
    if ALL in names and missing:
        adopted.memory = {name: node for name, node in adopted.memory.items() if name not in missing}
    return [name for name in names if name not in (*unknown, *missing)] or ["none"]


def _other_options(config: EvalConfig, stored: Mapping[str, Any]) -> Iterator[str]:
    """The options of the world that differ from the run's. A group that names another class differs as a whole."""
    whole = asdict(config)
    for group in ("env", "mix", "agent", "rollout", "max_tasks"):
        current = whole[group]
        if group in ("rollout", "max_tasks"):
            current = {name: current[name] for name in stored[group]}
        changed = [key for key in differences({group: stored[group]}, {group: current}) if key not in FINGERPRINTED]
        yield from [group] if f"{group}._target_" in changed else changed


def _other_code(config: EvalConfig, sources: Mapping[str, str]) -> list[str]:
    """The parts of the world whose code or data is not what the run began with."""
    before = read_sources(Path(config.run or ""))
    before |= {key.removeprefix("eval_"): source for key, source in before.items() if key.startswith("eval_agent")}
    return [key for key, source in world_sources(sources).items() if before.get(key, source) != source]
