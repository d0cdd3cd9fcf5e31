"""Checks before a run, which find now what would otherwise stop it after episodes have been paid for."""

import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.guide.backbone import check_backbone
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import read_settings
from mempi.models.checks import check_language_model, check_vision_model
from mempi.models.freeing import free_memory
from mempi.models.loading import load_tokenizer, pick_device, pick_dtype
from mempi.rollout.mixture import route
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.run_folder import BANK, CONFIG, existing, read_config
from mempi.types import Bank
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.devices import check_gpus
from mempi_configs.endpoints import check_endpoint, endpoints_in
from mempi_configs.plugins import build_callable, target_of
from mempi_configs.schema import TrainConfig
from mempi_train.algorithms.base import new_algorithm
from mempi_train.rl.trainer import new_proposers, new_task_sampler
from mempi_train.rl.vllm_sampler import check_vllm
from mempi_train.run_artifacts import RunArtifacts
from mempi_train.stages.distill import new_guide, prompt_and_tokenizer
from mempi_train.stored_work import StoredWork

log = logging.getLogger(__name__)

SAMPLED_TASKS = 3
DEFAULT_ENV = "mempi_envs.text.errands.Errands"


def check_training(config: TrainConfig) -> None:
    """Finds now what would otherwise stop the run in a later stage."""
    if config.dry_run:  # a real run has done so before it started its ranks
        check_gpus(config)
    pick_dtype(config.guide.dtype, pick_device(config.guide.device))
    build_callable("algo.reward", config.algo.reward)
    build_callable("algo.advantage", config.algo.advantage)
    new_algorithm(config.algo)
    new_task_sampler(config.algo)
    new_proposers(config.algo)
    _check_pipeline(config)
    if config.guide.checkpoint:
        read_settings(Path(config.guide.checkpoint))
    else:
        PromptFormat(**asdict(config.guide.prompt))
        check_backbone(config.guide.model)
        check_language_model(config.guide.model)
        if config.guide.prompt.screenshot:
            check_vision_model(config.guide.model)
    load_tokenizer(config.tokenizer)
    if config.sampler.engine == "vllm":
        check_vllm(config)


def _check_pipeline(config: TrainConfig) -> None:
    obstacles = {
        "rollout.ask_every, which asks the guide while it is being trained": config.rollout.ask_every,
        "rollout.ask_after_error, which asks the guide while it is being trained": config.rollout.ask_after_error,
        "env.concurrency=0, which keeps episodes in the main thread": config.env.get("concurrency") == 0,
    }
    if config.algo.max_staleness and not (config.env.get("workers") or config.env.get("python")):
        needs_main_thread = getattr(target_of("env", config.env), "needs_main_thread", False)
        obstacles["env.workers=0, as this environment needs the main thread; or give it workers"] = needs_main_thread
    for obstacle in filter(obstacles.get, obstacles):
        require(not config.algo.max_staleness, f"give algo.max_staleness=0 with {obstacle}")


def warn_of_idle_ranks(config: TrainConfig, ranks: int) -> None:
    """A prompt is never split between ranks, so a batch of fewer prompts leaves some with nothing to do."""
    sizes = {
        "distill.batch_size": config.distill.batch_size if config.distill.enabled else ranks,
        "algo.tasks_per_step": config.algo.tasks_per_step if config.algo.steps else ranks,
    }
    for key, size in sizes.items():
        if size < ranks:
            log.warning("%s=%d leaves %d of the %d ranks idle; raise it, or use fewer", key, size, ranks - size, ranks)


def check_goals_fit(config: TrainConfig, scheduler: Scheduler) -> None:
    """Finds tasks that are too long for the guide before any episode is played. Refuses a split that has no others.

    Of an environment that has workers, and so may be slow to open, it looks at a few validation tasks alone.
    """
    prompt, tokenizer = prompt_and_tokenizer(config.guide)
    suite = scheduler.suite
    splits = {"validation": suite.task_ids("validation")} if config.algo.steps and not config.stop_after else {}
    if any(hasattr(route(suite, each)[0], "workers") for each in suite.task_ids("validation")):
        splits = {split: tasks[:SAMPLED_TASKS] for split, tasks in splits.items()}
    elif config.compared and not config.stop_after:
        splits[config.split] = suite.task_ids(config.split)
    if not scheduler.rollout.has_turns:
        splits["train"] = suite.task_ids("train")
    for split, tasks in splits.items():
        starts = scheduler.contexts(tasks)
        too_long = [start.task.id for start in starts if not prompt.fits(tokenizer, start.task.goal)]
        if not too_long:
            continue
        cause = (
            f"{len(too_long)} of {len(starts)} {split} tasks, such as {too_long[0]}, are over the guide's "
            f"{prompt.max_prompt_tokens} tokens. Raise guide.prompt.max_prompt_tokens, or move the detail into the "
            "observation, which can be shortened"
        )
        require(len(too_long) < len(starts), cause)
        log.warning("%s. Otherwise the guide does not train on them, and gives them no hint", cause)


def check_guide_loads(run: RunArtifacts) -> None:
    """Loads the guide once if a bank is to be paid for first. Nothing less finds missing weights or layers."""
    config = run.config
    has_bank = (config.bank and not config.explores) or (run.folder / BANK).exists()
    trains_guide = not (config.pilot or config.stop_after == "bank" or (run.folder / "guide").exists())
    if trains_guide and config.trains_on_bank and not has_bank:
        new_guide(config.guide, config.seed)
        free_memory()


def check_endpoints(run: RunArtifacts, stored: StoredWork, meter: SpendingMeter) -> None:
    """Tries each endpoint that the run still needs, so that a typo in the last is found before the first is paid."""
    config = run.config
    collects = config.explores and not (run.folder / BANK).exists()
    reinforces = config.algo.steps and not config.stop_after and not (run.folder / "guide").exists()
    compares = config.compared and not config.stop_after and not run.is_compared
    needed = {
        "hinter": collects and (config.trains_on_bank or config.stop_after == "bank" or compares),
        "agent": (collects and config.trains_on_bank) or reinforces or (compares and not config.eval_agent),
        **dict.fromkeys(("env", "mix"), collects or reinforces or compares),
        **dict.fromkeys(("eval_agent", "llm", "memory"), compares),
    }
    options = {**asdict(config), "memory": {name: config.memory[name] for name in config.compared}}
    for label, node in endpoints_in({key: options[key] for key in needed if needed[key]}):
        key = digest(node["base_url"], node["model"], node.get("api_key_env"))[:12]
        if not stored.is_checked(key):
            check_endpoint(label, node, meter)
            stored.note_checked(key)


def check_default_env(config: TrainConfig, scheduler: Scheduler, own_bank: Bank | None, folder: Path) -> list[str]:
    """Refuses to train and judge hints from elsewhere on the default environment, unless that was asked for.

    Where they may belong to it, or the run is past Stage 1 already, it warns and returns the note for the table.
    """
    inputs = {"logs": config.logs, "bank": config.bank, "guide.checkpoint": config.guide.checkpoint}
    keys = [key for key, value in inputs.items() if value]
    if not keys or config.stop_after or config.gives("env", "mix") or config.env["_target_"] != DEFAULT_ENV:
        return []
    if own_bank and {entry.task_id for entry in own_bank} & set(scheduler.suite.task_ids("train")):
        return []
    note = (
        f"{keys[0]}= was given with no env=, so Stage 2 and the comparison play the built-in errands, which may have "
        "nothing to do with it. Give your own env=, or stop_after=distill to keep the Stage 1 guide."
    )
    is_from_elsewhere = config.logs or config.bank or _env_of_run(Path(config.guide.checkpoint or "")) != DEFAULT_ENV
    is_under_way = not config.fresh and existing(folder, ("checkpoints", "guide"))
    require(
        not is_from_elsewhere or is_under_way or config.gives("experiment"),
        f"{note} If you mean the errands, give env=errands.",
    )
    log.warning(note)
    return [note]


def _env_of_run(guide: Path) -> str:
    """The `_target_` of the environment of the run that holds the guide. The default one if no run does."""
    for run in guide.resolve().parents[:2]:
        with suppress(MempiError, OSError, KeyError, TypeError):
            return str(read_config(run / CONFIG)["env"]["_target_"])
    return DEFAULT_ENV
