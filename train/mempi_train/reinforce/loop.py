"""The Stage 2 loop: play groups, credit them, update, and now and then validate."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mempi.bank.bank import Bank
from mempi.errors import SpendingCapError
from mempi.guide.guide import Guide
from mempi.objective.rewards import Reward
from mempi.progress import Progress
from mempi.rollout.mixture import training_shares
from mempi.rollout.runner import Runner
from mempi.seeding import derive_seed
from mempi_configs.plugins import bind
from mempi_configs.schema import AlgoConfig
from mempi_eval.tracking import MetricsLog
from mempi_train.reinforce.algorithms import make_algorithm
from mempi_train.reinforce.checkpoints import Checkpoints, Position
from mempi_train.reinforce.curriculum import Curriculum
from mempi_train.reinforce.forks import fork_points
from mempi_train.reinforce.groups import play_groups, waive_length
from mempi_train.reinforce.metrics import describe
from mempi_train.reinforce.update import Updater
from mempi_train.reinforce.validation import validate

log = logging.getLogger(__name__)

CALIBRATION_TASKS = 32


def reinforce(
    guide: Guide,
    runner: Runner,
    bank: Bank,
    config: AlgoConfig,
    seed: int,
    checkpoints: Checkpoints,
    metrics: MetricsLog,
) -> Path:
    """Trains `guide`, going on from the newest checkpoint if there is one, and returns the best checkpoint."""
    curriculum = Curriculum(training_shares(runner.suite), bank, config.focus)
    reward: Reward = bind("algo.reward", config.reward)
    algorithm, updater = make_algorithm(config, guide.head), Updater(guide, config)

    def validate_if_due(position: Position) -> bool:
        step = position.step
        if position.validated_step == step or not (step % config.validate_every == 0 or step == config.steps):
            return False
        found = validate(guide, runner, runner.contexts(runner.suite.task_ids("validation")), reward)
        guide.threshold, position.validated_step = found.threshold, step
        if step == 0 or found.reward >= position.best_reward:
            position.best_step, position.best_reward = step, found.reward
        metrics.log("validation", step, asdict(found))
        log.info("step %d: validation success %.2f, speak rate %.2f", step, found.success, found.speak_rate)
        return True

    def train_step(step: int) -> dict[str, Any]:
        started, rng = time.monotonic(), random.Random(derive_seed(seed, "step", step))
        contexts = runner.contexts(curriculum.draw(config.tasks_per_step, rng.getrandbits(32)))
        if runner.asking:
            contexts = fork_points(guide, runner, contexts, rng.getrandbits(32))
        decide = partial(algorithm.decide, rng=rng)
        groups = play_groups(guide, runner, contexts, decide, reward, config.temperature, rng.getrandbits(32))
        if config.waive_length_on_failure:
            groups = [waive_length(group, reward) for group in groups]
        groups = algorithm.credit(groups)
        lessons = rng.sample(list(bank), min(config.tasks_per_step, len(bank))) if config.imitation_weight else []
        imitate = [
            (guide.encode(e.task, e.observation, e.screenshot), guide.prompt.encode_hint(guide.tokenizer, e.hint))
            for e in lessons
        ]
        losses = updater.update(groups, imitate, _rate_share(step, config))
        algorithm.learn(groups, step)
        curriculum.observe(groups)
        return {**describe(groups), **losses, "faults": runner.faults, "seconds": time.monotonic() - started}

    saved = checkpoints.position()
    metrics.rewind(("reinforce", "validation"), saved.step if saved else -1)
    if saved:
        log.info("resuming after step %d", saved.step)
        checkpoints.restore(saved.step, updater, algorithm, curriculum)
    elif not guide.head.weight.any():
        _calibrate(guide, runner, curriculum.draw(CALIBRATION_TASKS, seed))
    position = saved or Position(step=0, best_step=0, best_reward=0.0, validated_step=-1)
    progress = Progress("Stage 2 steps", config.steps - position.step)

    try:
        if validate_if_due(position):
            checkpoints.save(position, updater, algorithm, curriculum)
        for step in range(position.step + 1, config.steps + 1):
            record = train_step(step)
            metrics.log("reinforce", step, record)
            progress.advance(note=f"success with a hint {record['success_speak'] or 0:.2f}")
            position.step = step
            if validate_if_due(position) or step % config.save_every == 0:
                checkpoints.save(position, updater, algorithm, curriculum)
    except SpendingCapError:  # raised while playing, so the guide is as the last whole step left it
        checkpoints.save(position, updater, algorithm, curriculum)
        raise
    return checkpoints.path(position.best_step)


def _rate_share(step: int, config: AlgoConfig) -> float:
    """Linear from 1 down to `final_rate_share`."""
    return 1 - (1 - config.final_rate_share) * (step - 1) / max(config.steps - 1, 1)


def _calibrate(guide: Guide, runner: Runner, task_ids: Sequence[str]) -> None:
    # Raw hidden states are so large and so alike that a head on them saturates within a few steps.
    prompts = guide.encode_all([context.shown for context in runner.contexts(task_ids)])
    with torch.no_grad():
        guide.head.calibrate(guide.score([(prompt, ()) for prompt in prompts]).features)
