"""The Stage 2 loop. Every rank runs it: each plays its share of a step's tasks, and then all hold the same groups."""

import random
import time
from pathlib import Path
from typing import Any

from mempi.utils.progress import Progress
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed
from mempi_eval.tracking import MetricsLog
from mempi_train.reinforce.groups import waive_length
from mempi_train.reinforce.metrics import describe
from mempi_train.reinforce.stage import Stage


def train_step(stage: Stage, step: int) -> dict[str, Any]:
    config = stage.config
    started = time.monotonic()
    rng = random.Random(derive_seed(stage.seed, "step", step))

    tasks = stage.curriculum.draw(config.tasks_per_step, rng.getrandbits(32))
    groups = stage.play(tasks, step, rng)  # a silent branch and sampled hints for each task, with their rewards
    groups = stage.abstaining.apply(groups)
    if config.waive_length_on_failure:
        groups = [waive_length(group, stage.reward) for group in groups]

    with timed("Stage 2 updates"):
        groups = stage.algorithm.credit(groups)  # Δ, the gate, and the advantages of decisions and hints
        rate_share = 1 - (1 - config.final_rate_share) * (step - 1) / max(config.steps - 1, 1)
        losses = stage.updater.update(groups, stage.rehearsal(rng), rate_share)  # the clipped surrogate and KL
        stage.algorithm.learn(groups, step)  # the fitted decision head, or the critic
    stage.curriculum.observe(groups)
    counts = stage.engine.total(stage.runner.counts)
    return {**describe(groups), **losses, **counts, "seconds": time.monotonic() - started}


def reinforce(stage: Stage, metrics: MetricsLog) -> Path:
    """Trains the stage's guide, going on from the newest checkpoint if there is one, and returns the best one."""
    config = stage.config
    with stage.interruptions, stage.runner.alone():
        position = stage.begin()
        metrics.rewind(("reinforce",), position.step)
        metrics.rewind(("validation",), position.validated_step)
        progress = Progress("Stage 2 steps", config.steps - position.step)
        while True:
            step = position.step
            if position.validated_step != step and (step % config.validate_every == 0 or step == config.steps):
                metrics.log("validation", step, stage.validate())
                stage.save()
            elif progress.done and step % config.save_every == 0:
                stage.save()
            if step == config.steps:
                return stage.checkpoints.path(position.best_step)
            record = train_step(stage, step + 1)
            metrics.log("reinforce", step + 1, record)
            position.step += 1
            progress.advance(note=f"success with a hint {record['success_speak'] or 0:.2f}")
