"""Groups to update a guide on, and the plain way to do it."""

import random
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from helpers import ON_POLICY, Doors, Parrot, config

from mempi.episodes.keys import Replicates
from mempi.episodes.records import TRAINING, Work
from mempi.guide.guide import Guide
from mempi.guide.tree_support import TreeSupport
from mempi.rollout.gym.loop import gym_scheduler
from mempi_train.algorithms.base import Algorithm, make_algorithm
from mempi_train.rl.batches import played_groups, proposals_of, requests_of
from mempi_train.rl.sampling import plan_groups


@contextmanager
def without_short_cuts():
    """Every branch runs, as a sequence of its own."""
    with (
        patch.object(Guide, "trees", property(lambda _: TreeSupport(0))),
        patch.object(Algorithm, "has_gradient", lambda *_: True),
    ):
        yield


def settings(*overrides):
    on_policy = [] if any(option.startswith("algo=") and option != "algo=grpo" for option in overrides) else [ON_POLICY]
    on_policy += ["algo.replayed_tasks=0"] if "algo=ppo" in overrides else []
    return config("algo.temperature=1", "algo.imitation_weight=0", "algo.entropy_weight=0", *on_policy, *overrides).algo


def arbitrary_reward(episode, length_share):
    return random.Random(episode.hint).random() if episode.hint else 0.1


def play_groups(guide, scheduler, contexts, decide, reward, temperature, seed):
    """One step's groups as the trainer makes them, without its queue and its ranks."""
    plan = plan_groups(guide, contexts, decide, temperature, seed)
    work = Work(TRAINING, scheduler.table.size)
    replicates = Replicates(scheduler.ledger.world, work)
    tasks = proposals_of(plan, lambda asked, n: replicates.key(asked, scheduler.rollout, asking=n), False, True)
    scheduler.play_owed(work, requests_of(tasks), scheduler.rollout)
    return played_groups(guide, scheduler, tasks, plan, reward, share_repeats=False)


def play(guide, algo, reward=arbitrary_reward, decide=None, tasks=("0 locked", "1 open", "2 locked")):
    scheduler, algorithm = gym_scheduler(Doors(), Parrot()), make_algorithm(algo, guide.head)
    decide = decide or partial(algorithm.decide, rng=random.Random(0))
    return algorithm.advantages(
        play_groups(guide, scheduler, scheduler.contexts(tasks), decide, reward, algo.temperature, 0)
    )


def gradient(updater, groups):
    updater.engine.optimizer.zero_grad()
    updater.backward(groups)
    return {name: weight.grad.clone() for name, weight in updater.guide.named_parameters() if weight.grad is not None}
