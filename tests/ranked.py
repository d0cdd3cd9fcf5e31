"""Run as a program: updates a guide under each strategy on two ranks, and saves the weights to compare."""

import random
import sys
from functools import partial

import torch
from helpers import ON_POLICY, Doors, Parrot, config, shake, tiny_guide
from safetensors.torch import save_file
from updates import play_groups

from mempi.rollout.gym.loop import gym_scheduler
from mempi.runtime.distributed.launch import run_on_ranks
from mempi_configs.schema import DistributedConfig
from mempi_train.algorithms.base import make_algorithm
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.update import Updater

POLICY = ("algo.decision=policy", "algo.detach_decision=false")
# The clip switches a token's gradient off. bfloat16 moves a ratio by some 0.02, enough to cross it, so that even one
# process's norm jumps by a third when its weights move by 1e-5. The float32 cases hold the ranks to the clipped loss.
UNCLIPPED = ("algo.clip=100", "algo.max_grad_norm=100")
CASES = {
    "ddp": ({"strategy": "ddp"}, POLICY, {}),
    "ddp recomputed": (
        {"strategy": "ddp", "gradient_checkpointing": True},
        ("algo=ppo", "algo.gate=false", "algo.replayed_tasks=0"),
        {},
    ),
    "ddp skipping": (
        {"strategy": "ddp", "gradient_checkpointing": True},
        ("algo.kl_weight=0", "algo.entropy_weight=0"),
        {},
    ),
    "zero2": ({"strategy": "zero2"}, POLICY, {}),
    "zero2 offloaded": ({"strategy": "zero2", "offload": True}, ("algo=grpo_coupled", "algo.passes=2"), {}),
    "zero3": ({"strategy": "zero3"}, POLICY, {}),
    "zero3 recomputed": ({"strategy": "zero3", "gradient_checkpointing": True, "offload": True}, (), {}),
    "zero3 whole model": ({"strategy": "zero3"}, ("algo.learning_rate=3e-5",), {"lora": False}),
    "zero2 bfloat16": ({"strategy": "zero2"}, UNCLIPPED, {"dtype": "bfloat16"}),
    "zero3 bfloat16": ({"strategy": "zero3"}, UNCLIPPED, {"dtype": "bfloat16"}),
}
SETTINGS = ("algo.kl_weight=0.1", "algo.group_size=3", "algo.micro_batch_tokens=20", "algo.max_grad_norm=0.5")
# Three passes for two ranks; then one pass, which leaves a rank with nothing; then one after a restore.
STEPS = [("0 locked", "1 open", "2 locked"), ("3 locked",), ("4 open", "5 locked")]


def trained(case, world=None, **update_shape):
    options, overrides, shape = CASES[case]
    on_policy = [] if any(option.startswith("algo=") for option in overrides) else [ON_POLICY]
    algo = config(*SETTINGS, *on_policy, *overrides).algo
    process_group = ProcessGroup(world, DistributedConfig(**options)) if world else None
    sampler, scheduler = shake(tiny_guide(**shape)), gym_scheduler(Doors(), Parrot())
    algorithm = make_algorithm(algo, sampler.head)
    decide = partial(algorithm.decide, rng=random.Random(0))

    def reward(episode, _):
        return (
            random.Random(episode.hint).random()
            if episode.hint
            else 0.1 + ("skipping" in case and "open" in episode.task.id)
        )

    batches = [
        algorithm.advantages(play_groups(sampler, scheduler, scheduler.contexts(t), decide, reward, 1, 0))
        for t in STEPS
    ]
    updater = Updater(shake(tiny_guide(**shape | update_shape)), algo, process_group)
    norms = [updater.update(batches[0], [([5, 6], [7, 8])])["grad_norm"], updater.update(batches[1])["grad_norm"]]
    state = {name: tensor.clone() for name, tensor in updater.engine.state().items()}
    if process_group:
        state = process_group.all_gather([state])[0]
        updater = Updater(shake(tiny_guide(**shape | update_shape)), algo, process_group)
        updater.engine.load(state)
    norms.append(updater.update(batches[2])["grad_norm"])
    with updater.engine.gathered_weights():
        found = {name: weight.detach().clone() for name, weight in updater.guide.named_parameters()}
    state = process_group.all_gather([updater.engine.state()])[0] if process_group else updater.engine.state()
    backbone = range(len(updater.guide.trainable_weights()))
    momentum = torch.cat([state[f"optimizer/{index}/exp_avg"].flatten() for index in backbone])
    return {**found, "norms": torch.tensor(norms), "momentum": momentum}


def work(world):
    for case in CASES:
        save_file(trained(case, world), f"{case}.{world.rank}")
    if not world.is_main:
        list(world.jobs())


if __name__ == "__main__":
    import ranked

    run_on_ranks(DistributedConfig(num_processes=2), ranked.work, ranked.work)
    sys.exit()
