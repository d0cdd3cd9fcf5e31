"""The keys by which work is reused, and the options that go into them.

Episodes are reused by the *world* key, a bank by the *bank* key and a Stage 1 guide by the *guide* key. Every option
counts, but for secrets and those that their class lists in `incidental_options`: where things are kept, how fast they
go, and when they stop. `sources` are the fingerprints of the user's code and data, by dotted key.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from mempi.errors import PACKAGES, MempiError
from mempi.runtime.migrate import superseded_options
from mempi.runtime.run_folder import CONFIG, read_config
from mempi.types import Bank
from mempi.utils.imports import locate
from mempi.utils.secret_options import without_secrets
from mempi.utils.secrets import HIDDEN
from mempi.utils.seeding import digest
from mempi_configs.plugins import Passed, is_own_loop
from mempi_configs.schema import EvalConfig, GrpoConfig, RunConfig, TrainConfig
from mempi_configs.schema.rollout import Hosting

ENVIRONMENT = r"(env|mix\.[^.]+)"
# These say what a run does with the tasks, and not how one of them is played.
NOT_OF_EPISODES = re.compile(rf"{ENVIRONMENT}\.(weight|collect_source|guide_tokens|screen)")
TYPED_GROUPS: dict[str, list[Any]] = {
    "": [TrainConfig, EvalConfig],
    **{group.name: [group.type] for group in fields(TrainConfig) if is_dataclass(group.type)},
}

Options = Mapping[str, Any]  # a whole config as nested mappings, or some of its groups


def world_key(config: RunConfig, sources: Mapping[str, str], agent: str = "agent") -> str:
    """A hash of all that shapes the episode of one task with one hint: the agent, the environment and the seed.

    It leaves out the list of tasks, so that added tasks keep the old ones' episodes, and when a memory is asked again
    (`rollout.ask_*`). `agent` is "agent" or "eval_agent"; a run that has no `eval_agent` has one key for both.
    """
    agent = agent if getattr(config, agent, None) else "agent"
    options = identity({"env": config.env, "mix": config.mix, "agent": getattr(config, agent)})
    code = _sources_under(sources, "env", "mix", agent)
    if is_own_loop(config.env):  # a Gymnasium suite's data may also hold what grades a task
        options.pop("env.tasks", None)
        code.pop("env.tasks", None)
    return digest(
        {key: value for key, value in options.items() if not NOT_OF_EPISODES.fullmatch(key)},
        {key.removeprefix("eval_"): value for key, value in code.items()},
        config.rollout.max_steps,
        config.seed,
    )[:12]


def bank_key(config: TrainConfig, sources: Mapping[str, str], played: object = None, logged: object = None) -> str:
    """A hash of all that shapes a bank. It is made from what was `played`, or from what was `logged`."""
    parts: list[object] = [identity({"hinter": config.hinter}), _sources_under(sources, "hinter", "collect")]
    if played:
        default_sources = [node.get("collect_source") for node in (config.env, *config.mix.values())]
        parts += [world_key(config, sources), played, sources.get("env.tasks"), config.guide.prompt.screenshot]
        parts += [identity({"collect": asdict(config.collect)}), default_sources]
    if logged:  # the options of reading have shaped it already
        parts.append(logged)
        if config.collect.judge:
            parts += [identity({"judge": config.collect.judge}), config.collect.success_reward]
    return digest(parts)[:12]


def guide_key(config: TrainConfig, lessons: Bank, epochs: float, max_hint_tokens: int, start: str | None) -> str:
    """A hash of all that shapes a Stage 1 guide. `start` is the fingerprint of `guide.checkpoint`, if there is one."""
    options = {**asdict(config.distill), "epochs": epochs}
    del options["search"], options["hint_kind"]  # the lessons stand for these
    taught = [(entry.task, entry.observation, entry.hint, digest(entry.screenshot)) for entry in lessons]
    return digest(taught, asdict(config.guide), options, config.seed, max_hint_tokens, start)[:12]


def identity(options: Options) -> dict[str, Any]:
    """The options that shape results, by dotted key. They are the user's own, so their classes may be imported."""
    return {key: value for key, value in flattened(options).items() if not is_incidental(options, key)}


def differences(stored: Options, options: Options) -> list[str]:
    """The dotted keys at which the user's options shape results otherwise than the stored ones did."""
    before, now = flattened(stored), flattened(options)
    before.pop("format", None)
    # An earlier release may have hidden what is now known to be no secret.
    changed = [key for key in before.keys() | now.keys() if before.get(key) not in (now.get(key), HIDDEN)]
    algo = options.get("algo", {})
    superseded = superseded_options(stored, [name for name in algo if algo[name] == getattr(GrpoConfig, name, None)])
    return sorted(key for key in changed if key not in superseded and not is_incidental(options, key))


def changed_options(folder: Path, options: Options) -> list[str]:
    """The dotted keys that differ from those of the folder's last run."""
    if not (folder / CONFIG).exists():
        return []
    stored = read_config(folder / CONFIG)
    # A memory that was added to mempi since is no change of the user's.
    memory = {name: node for name, node in options["memory"].items() if name in stored.get("memory", ())}
    return differences(stored, {**options, "memory": memory})


def flattened(options: Options) -> dict[str, Any]:
    """Every option by its dotted key, with the secrets hidden."""
    return dict(leaves(without_secrets(options)))


def leaves(options: Options, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every option with its dotted key."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def is_incidental(options: Options, key: str, are_trusted: bool = True) -> bool:
    """Whether the class that takes the option, or takes the group that it is in, says that it changes no result.

    A class that options from someone else name is not imported, unless it is mempi's.
    """
    names = key.split(".")
    node: Any = options
    for depth, name in enumerate(names):
        if any(name in _declared_by(owner) for owner in _owners(".".join(names[:depth]), node, are_trusted)):
            return True
        node = node.get(name) if isinstance(node, Mapping) else None
    return False


def _owners(group: str, node: Any, are_trusted: bool) -> Iterator[Any]:
    """The classes whose options stand at that dotted key."""
    yield from TYPED_GROUPS.get(group, ())
    if re.fullmatch(ENVIRONMENT, group):
        yield Hosting
    target = node.get("_target_") if isinstance(node, Mapping) else None
    if isinstance(target, Passed):
        yield target.value
    elif isinstance(target, str) and (are_trusted or _is_harmless_to_import(target)):
        with suppress(MempiError):  # it may be importable only under env.python; building it reports any other cause
            yield locate("_target_", target)


def _is_harmless_to_import(target: str) -> bool:
    is_mempis = target.partition(".")[0] in PACKAGES and "__" not in target
    return is_mempis or target.replace(":", ".").rpartition(".")[0] in sys.modules


def _declared_by(owner: Any) -> set[str]:
    """Its incidental options, with those of its bases, and of the class that it hands its other options on to."""
    declared = {name for base in getattr(owner, "__mro__", ()) for name in vars(base).get("incidental_options", ())}
    return declared | _declared_by(owner.forwards_to) if hasattr(owner, "forwards_to") else declared


def _sources_under(sources: Mapping[str, str], *groups: str) -> dict[str, str]:
    return {key: value for key, value in sources.items() if key.partition(".")[0] in groups}
