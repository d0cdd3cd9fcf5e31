"""What `train` and `evaluate` share: turning their arguments into a config."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mempi.errors import require
from mempi.runtime.run_folder import STAGES
from mempi_configs.checking import given_keys
from mempi_configs.compose import load_config
from mempi_configs.plugins import Passed
from mempi_configs.schema import ALL, EvalConfig, RunConfig, TrainConfig


def config_of_call(
    name: str,
    run: Any,
    tasks: Any,
    output_dir: str | Path | None,
    overrides: Sequence[str],
    config: RunConfig | None,
    memories: Mapping[str, Any] | None,
    plugins: Mapping[str, Any],
    logs: Any = None,
) -> Any:
    """`plugins` has the objects for plug-ins by dotted key, and None where the config's own is meant."""
    require(
        memories is None or isinstance(memories, Mapping),
        "memories maps names to objects; list built-in ones in overrides",
    )
    kind = TrainConfig if name == "train" else EvalConfig
    require(config is None or isinstance(config, kind), f"config must be a {kind.__name__}, not {config!r:.60}")
    plugins = {**plugins, **{f"memory.{each}": memory for each, memory in (memories or {}).items()}}
    values: dict[str, Any] = {key: {"_target_": Passed(each)} for key, each in plugins.items() if each is not None}
    require(run is None or "env" not in values, "give your function or env, not both")
    require(run is None or tasks is not None or any("env.tasks" in each for each in overrides), "give the tasks too")
    chooses_env = any(each.startswith("env=") for each in overrides) or (config and config.env)
    require(tasks is None or run is not None or chooses_env, "tasks are for your own agent; give your function too")
    if "algo" in values:  # its other options stay
        values["algo._target_"] = values.pop("algo")["_target_"]
    if isinstance(tasks, Iterator):
        tasks = list(tasks)
    for key, value in {"env.run": run, "env.tasks": tasks, "logs": _listed_logs(logs)}.items():
        if value is not None:
            values[key] = value if isinstance(value, str | Path) else Passed(value)
    if output_dir is not None:
        values["output_dir"] = Path(output_dir).expanduser()
    if config and config.composed and not values and not overrides:
        return config

    require(not isinstance(overrides, str), f"overrides must be a list, as in overrides=[{overrides!r}]")
    chosen = ["env=function"] if run is not None else []
    composed = load_config(name, [*chosen, *overrides], config, values)
    if "memories" not in given_keys(overrides) and ALL not in composed.memories:
        composed.memories += [each for each in memories or () if each not in composed.memories]
    if output_dir is not None and "stage_dir" not in composed.given and composed.stage_dir == RunConfig.stage_dir:
        composed.stage_dir = str(Path(composed.output_dir, STAGES))  # so that nothing is written outside output_dir
    return composed


def _listed_logs(logs: Any) -> Any:
    """A path as it is, and records as a list, since they are read more than once."""
    if logs is None or isinstance(logs, str | Path):
        return logs
    if hasattr(logs, "iterrows"):  # a pandas table, which would iterate over its columns' names
        return logs.to_dict("records")
    is_records = isinstance(logs, Iterable) and not isinstance(logs, Mapping | bytes)
    require(is_records, f"logs must be a path or an iterable of records, not a {type(logs).__name__}")
    return list(logs)
