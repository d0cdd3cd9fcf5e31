"""What a step of the default learner takes against the episodes stored: python eval/benchmarks/learner_time.py

The episodes are those of the simulated `places` agent with random hints, each on a task of its own, which leaves the
critic nothing to merge. The guide is the tiny one, since its gradient steps take as long whatever the table holds.
"""

import json
import random
import time

import torch
from simulated_agents import places

from mempi.finetuning.engine import Engine
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.learner.content import Lesson, content_loss_terms
from mempi.learner.evidence import Evidence, Situation
from mempi.learner.groups import Valuer
from mempi_configs.schema import GrpoConfig
from mempi_train.rl import table_learner, task_sampler

ROOMS = ("attic", "cellar", "garage", "garden", "kitchen", "study")


def stored(episodes: int) -> Evidence:
    """That many played episodes."""
    agent = places(seed=0)
    rng = random.Random(0)
    evidence = Evidence()
    for number in range(episodes):
        task = rng.choice(agent.tasks)
        hint = f"Call search_{rng.choice(ROOMS)}, then visit_{rng.choice(ROOMS)}."
        evidence.add_played(Situation(str(number), task.goal, ""), hint, agent.run(task, hint).score)
    return evidence


def step_seconds(evidence: Evidence, engine: Engine) -> dict[str, float]:
    """Of fitting the critic, of valuing as many groups as a step does, and of an average step's gradients."""
    config = GrpoConfig()
    lessons_in_a_step = config.replay_updates * config.replay_batch_size
    valued = (task_sampler.POOL_FACTOR + 1) * config.tasks_per_step + table_learner.POOL_FACTOR * lessons_in_a_step
    started = time.perf_counter()
    valuer = Valuer(evidence)
    fitted = time.perf_counter()
    groups = valuer.groups(list(evidence.situations)[:valued])
    lessons = [Lesson(group.situation, targets) for group in groups if (targets := group.targets())]
    chosen = time.perf_counter()
    for first in range(0, lessons_in_a_step, config.replay_batch_size):
        engine.backward(content_loss_terms(engine, lessons[first : first + config.replay_batch_size]))
        engine.step(config.learning_rate)
    trained = time.perf_counter()
    return {"fit": fitted - started, "values": chosen - fitted, "gradients": trained - chosen, "all": trained - started}


if __name__ == "__main__":
    torch.manual_seed(0)
    tiny = Engine(Guide.create("tiny", PromptFormat(max_hint_tokens=48), Lora(), "cpu"))
    step_seconds(stored(500), tiny)  # a warm-up
    for count in (1_000, 10_000):
        seconds = {name: round(value, 2) for name, value in step_seconds(stored(count), tiny).items()}
        print(json.dumps({"episodes": count, **seconds}))
