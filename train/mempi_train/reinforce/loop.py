"""The Stage 2 loop: play groups, credit them, update, and now and then validate."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from mempi.bank.bank import Bank
from mempi.guide.guide import Guide
from mempi.objective.rewards import Reward
from mempi.progress import Progress
from mempi.rollout.runner import Runner
from mempi.seeding import derive_seed
from mempi_configs.plugins import bind
from mempi_configs.schema import AlgoConfig
from mempi_eval.tracking import MetricsLog
from mempi_train.reinforce.algorithms import make_algorithm
from mempi_train.reinforce.checkpoints import Checkpoints, Position
from mempi_train.reinforce.curriculum import Curriculum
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
    curriculum = Curriculum(runner.suite.task_ids("train"), bank, config.focus)
    reward: Reward = bind("algo.reward", config.reward)
    algorithm, updater = make_algorithm(config, guide.head), Updater(guide, config)

    def validation_reward(step: int) -> float:
        found = validate(guide, runner, runner.contexts(runner.suite.task_ids("validation")), reward)
        guide.threshold = found.threshold
        metrics.log("validation", step, asdict(found))
        log.info("step %d: validation success %.2f, speak rate %.2f", step, found.success, found.speak_rate)
        return found.reward

    position = checkpoints.position()
    metrics.rewind(("reinforce", "validation"), position.step if position else -1)
    if position:
        log.info("resuming after step %d", position.step)
        checkpoints.restore(position.step, updater, algorithm, curriculum)
    else:
        if not guide.head.weight.any():
            _calibrate(guide, runner, curriculum.draw(CALIBRATION_TASKS, seed))
        position = Position(step=0, best_step=0, best_reward=validation_reward(0))
        checkpoints.save(position, updater, algorithm, curriculum)
    progress = Progress("Stage 2 steps", config.steps - position.step)

    for step in range(position.step + 1, config.steps + 1):
        started, rng = time.monotonic(), random.Random(derive_seed(seed, "step", step))
        contexts = runner.contexts(curriculum.draw(config.tasks_per_step, rng.getrandbits(32)))
        decide = partial(algorithm.decide, rng=rng)
        groups = play_groups(guide, runner, contexts, decide, reward, config.temperature, rng.getrandbits(32))
        if config.waive_length_on_failure:
            groups = [waive_length(group, reward) for group in groups]
        groups = algorithm.credit(groups)
        lessons = rng.sample(list(bank), min(config.tasks_per_step, len(bank))) if config.imitation_weight else []
        imitate = [
            (guide.encode(e.task, e.observation), guide.prompt.encode_hint(guide.tokenizer, e.hint)) for e in lessons
        ]
        losses = updater.update(groups, imitate, _rate_share(step, config))
        algorithm.learn(groups, step)
        curriculum.observe(groups)

        record = {**describe(groups), **losses, "faults": runner.faults, "seconds": time.monotonic() - started}
        metrics.log("reinforce", step, record)
        progress.advance(note=f"success with a hint {record['success_speak'] or 0:.2f}")
        position.step = step
        validating = step % config.validate_every == 0 or step == config.steps
        if validating and (earned := validation_reward(step)) >= position.best_reward:
            position.best_step, position.best_reward = step, earned
        if validating or step % config.save_every == 0:
            checkpoints.save(position, updater, algorithm, curriculum)

    return checkpoints.path(position.best_step)


def _rate_share(step: int, config: AlgoConfig) -> float:
    """Linear from 1 down to `final_rate_share`."""
    return 1 - (1 - config.final_rate_share) * (step - 1) / max(config.steps - 1, 1)


def _calibrate(guide: Guide, runner: Runner, task_ids: Sequence[str]) -> None:
    # Raw hidden states are so large and so alike that a head on them saturates within a few steps.
    prompts = [guide.encode(context.task.goal, context.observation) for context in runner.contexts(task_ids)]
    with torch.no_grad():
        guide.head.calibrate(guide.score([(prompt, ()) for prompt in prompts]).features)
