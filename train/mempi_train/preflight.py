"""Checks before a run, and `dry_run=true`, which makes them all, loads no weights and estimates the cost."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mempi.agents.checks import IdleAgent
from mempi.agents.endpoint import Endpoint, EndpointError
from mempi.bank.bank import load_bank
from mempi.bank.readers.logs import read_logs
from mempi.errors import MempiError, require, require_extra
from mempi.guide.backbone import check_backbone
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import read_settings
from mempi.models.loading import load_tokenizer, pick_device, pick_dtype
from mempi.rollout.base import Rollout
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.scheduler import Scheduler
from mempi.types import SPLITS
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.rollouts import is_own_loop, open_scheduler
from mempi_configs.builders.suites import open_suite
from mempi_configs.plugins import bind, build, build_callable, is_instance
from mempi_configs.schema import TrainConfig
from mempi_eval.memories import build_memories
from mempi_train import cost_estimates
from mempi_train.algorithms.base import new_algorithm
from mempi_train.rl.vllm_sampler import check_vllm

SAMPLED_TASKS = 3


def check_training(config: TrainConfig) -> None:
    """Finds now what would otherwise stop the run in a later stage."""
    pick_dtype(config.guide.dtype, pick_device(config.guide.device))
    build_callable("algo.reward", config.algo.reward)
    build_callable("algo.advantage", config.algo.advantage)
    new_algorithm(config.algo)
    if config.sampler.engine == "vllm":
        check_vllm(config.guide.prompt.screenshot)
    if config.guide.checkpoint:
        read_settings(Path(config.guide.checkpoint))
    else:
        PromptFormat(**asdict(config.guide.prompt))
        check_backbone(config.guide.model)
    load_tokenizer(config.tokenizer)


def check_goals_fit(config: TrainConfig, scheduler: Scheduler) -> None:
    """Where tasks cost nothing to open, finds a goal that is too long for the guide before any episode is played."""
    if scheduler.rollout.has_turns or config.guide.checkpoint or config.guide.prompt.screenshot:
        return
    prompt = PromptFormat(**asdict(config.guide.prompt))
    tokenizer = load_tokenizer(config.guide.model)
    for start in scheduler.contexts(scheduler.suite.task_ids("all")):
        prompt.encode(tokenizer, start.task.goal, "")


def dry_run(config: TrainConfig) -> None:
    """Prints each check and the estimates, and raises if a check failed."""
    found: dict[str, Any] = {}
    failed = []
    for name, check in _checks(config, found):
        try:
            print(f"ok       {name}{f': {said}' if (said := check()) else ''}", flush=True)
        except (EndpointError, MempiError, OSError) as error:
            print(f"missing  {name}: {error}", flush=True)
            failed.append(name)
    print("\n".join(cost_estimates.lines(config, found.get("tasks"), found.get("start_chars", 0))))
    require(not failed, f"not ready: {', '.join(failed)}")


def _checks(config: TrainConfig, found: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    def built(label: str, node: dict[str, Any]) -> None:
        if (
            not is_instance(node) and "suite" in bind(label, node, suite=None).keywords
        ):  # it can be built only with its suite
            return
        found[label] = build(label, node, meter=SpendingMeter())

    def memories() -> str:
        stand_in = Rollout()
        stand_in.has_turns = not is_own_loop(config.env)
        stand_in.language_model = getattr(found.get("agent"), "language_model", None)
        return ", ".join(build_memories(config, config.compared, Path(), stand_in, SpendingMeter()).memories)

    yield "tasks and their environment", lambda: _open_tasks(config, found)
    yield "guide", lambda: check_training(config)
    if config.distributed.strategy != "ddp":
        yield "DeepSpeed", lambda: require_extra("deepspeed", "deepspeed")
    if config.bank:
        yield "bank", lambda: f"{len(load_bank(Path(config.bank or '')))} hints"
    if config.logs:
        yield "logs", lambda: f"{len(read_logs(Path(config.logs or ''), 1.0, 'success').episodes)} episodes"
    for label in ("agent", "eval_agent", "hinter", "llm", "logger"):
        if node := getattr(config, label):
            yield label, lambda label=label, node=node: built(label, node)  # type: ignore[misc]
    endpoints = {(each["base_url"], each["model"]): each for each in _endpoints(asdict(config))}
    for (url, model), node in endpoints.items():
        yield f"endpoint {model} at {url.rpartition('@')[2]}", lambda node=node: _ask(node)  # type: ignore[misc]
    yield "memories", memories


def _open_tasks(config: TrainConfig, found: dict[str, Any]) -> str:
    with _without_agent(config) as scheduler:
        found["tasks"] = {split: len(scheduler.suite.task_ids(split)) for split in SPLITS}
        starts = scheduler.contexts(scheduler.suite.task_ids("train")[:SAMPLED_TASKS])
    require(starts, "no task could be started")
    found["start_chars"] = max(len(start.task.goal) + len(start.observation) for start in starts)
    return "{train} to train on, {validation} for validation, {test} for test".format(**found["tasks"])


@contextmanager
def _without_agent(config: TrainConfig) -> Iterator[Scheduler]:
    """A scheduler that can open tasks, with no model loaded and no task screened."""
    splits = ["train", "validation", config.split]
    if is_own_loop(config.env):
        with open_scheduler(config, splits, SpendingMeter()) as scheduler:
            yield scheduler
        return
    unscreened = replace(
        config, env={**config.env, "screen": False}, mix={k: {**v, "screen": False} for k, v in config.mix.items()}
    )
    with (
        open_suite(unscreened, splits, config.distributed.players or 1) as suite,
        closing(gym_scheduler(suite, IdleAgent(), retries=0)) as scheduler,
    ):
        yield scheduler


def _endpoints(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        if isinstance(node.get("base_url"), str) and isinstance(node.get("model"), str):
            yield node
        for value in node.values():
            yield from _endpoints(value)


def _ask(node: dict[str, Any]) -> None:
    options = {key: node[key] for key in ("model", "base_url", "api_key_env", "extra_body") if key in node}
    Endpoint(**options, retries=0, timeout=30).reply([{"role": "user", "content": "Say yes."}], 16, 0.0, 0)
