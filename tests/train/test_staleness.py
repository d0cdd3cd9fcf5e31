"""Stage 2 with `algo.max_staleness`."""

import json
import math
import random
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import variant
from helpers import config, read_jsonl, shake, tiny_guide
from safetensors.torch import load_file
from updates import gradient, play, settings

from mempi import Guide, MempiError, RolloutResult, Task, read_episodes
from mempi.runtime.metrics import MetricsLog
from mempi.utils.seeding import derive_seed
from mempi_train import train
from mempi_train.algorithms.base import MAX_SAMPLER_WEIGHT
from mempi_train.preflight import check_training
from mempi_train.rl.checkpoints import verify
from mempi_train.rl.staleness import rescore
from mempi_train.rl.update import Updater

RUN = ["experiment=smoke", "memories=[]", "distill.enabled=false", "algo.imitation_weight=0", "algo.max_staleness=2"]
RUN += ["algo.steps=7", "algo.save_every=2", "algo.validate_every=3", "checkpoints.keep=1", "keep_work=true"]
RUN += ["guide.prompt.max_hint_tokens=4"]
TASKS = {split: [Task(f"{split}{n}", f"{split} {n}") for n in range(4)] for split in ("train", "validation", "test")}


def lines(folder, stage):
    return [row for row in read_jsonl(f"{folder}/metrics.jsonl") if row["stage"] == stage]


def outcome(folder):
    tensors = load_file(f"{folder}/checkpoints/step-000007/trainer.safetensors")
    steps = [(row["stage"], row["step"], row["reward"]) for row in read_jsonl(f"{folder}/metrics.jsonl")]
    exported = [Path(folder, "guide", name).read_bytes() for name in ("adapter_model.safetensors", "guide.json")]
    return {name: tensor.tolist() for name, tensor in tensors.items()}, steps, exported


def uneven(task, hint):
    """The result depends on the request alone, and the order in which episodes end does not."""
    time.sleep(random.SystemRandom().uniform(0, 0.02))
    return RolloutResult(derive_seed(task.id, hint) % 5 / 4, tokens=1)


@pytest.mark.parametrize("algo", ["algo=grpo", "algo.on_policy=true", variant("algo=ppo")])
def test_a_run_that_is_stopped_again_and_again_ends_as_an_undisturbed_one(algo, monkeypatch):
    overrides = [*RUN, algo]
    train(uneven, TASKS, output_dir="whole", overrides=overrides)
    assert [row["staleness"] for row in lines("whole", "reinforce")] == [0, 1, 2, 2, 2, 2, 2]
    assert [row["step"] for row in lines("whole", "validation")] == [0, 3, 6, 7]
    if algo != "algo=grpo":
        assert lines("whole", "reinforce")[-1]["log_prob_gap"] > 10 * lines("whole", "reinforce")[0]["log_prob_gap"]
    stops = {("reinforce", 2), ("validation", 0), ("validation", 3), ("validation", 7)}
    seen = set()

    def log(self, stage, step, values, plain=MetricsLog.log):
        plain(self, stage, step, values)
        if (stage, step) in stops - seen:
            seen.add((stage, step))
            raise SystemExit  # saves nothing, as a kill would not

    monkeypatch.setattr(MetricsLog, "log", log)
    for _ in stops:
        with pytest.raises(SystemExit):
            train(uneven, TASKS, output_dir="cut", overrides=overrides)
    train(uneven, TASKS, output_dir="cut", overrides=overrides)
    assert outcome("cut") == outcome("whole")


def test_a_slow_validation_holds_up_no_step_and_still_gives_its_checkpoint_the_threshold():
    third_step_trained = threading.Event()

    def run(task, hint):
        if task.id.startswith("validation"):
            assert third_step_trained.wait(20)
        return float(hint is None)

    def on_step(stage, step, values):
        if (stage, step) == ("reinforce", 3):
            third_step_trained.set()

    def reward(episode, length_share):
        """Step 0 is the best, as its validation is the first to be rewarded."""
        rewarded.append(episode.task.id.startswith("validation"))
        return episode.score - sum(rewarded) // 5

    rewarded = []
    overrides = [*RUN, "rollout.retries=0", "algo.on_policy=true"]
    train(run, TASKS, output_dir="out", overrides=overrides, reward=reward, callbacks=[on_step])
    first = lines("out", "validation")[0]
    assert (first["episodes"], first["speak_rate"]) == (4, 0) and first["threshold"] > 0.5
    assert json.loads(Path("out/checkpoints/step-000007/trainer.json").read_text())["best_step"] == 0
    assert Guide.from_pretrained("out/guide").threshold == first["threshold"]
    verify(Path("out/checkpoints/step-000000"))
    assert sorted(path.name for path in Path("out/checkpoints").iterdir()) == ["step-000000", "step-000007"]


def test_a_cap_that_the_first_episodes_did_not_foretell_ends_in_a_guide_and_loses_no_episode():
    def dear_in_training(task, hint):
        return replace(uneven(task, hint), tokens=50 if task.id.startswith("train") else 1)

    train(dear_in_training, TASKS, output_dir="whole", overrides=RUN)
    capped = [*RUN, "env.concurrency=2"]
    assert train(dear_in_training, TASKS, output_dir="cut", overrides=[*capped, "spending.max_tokens=400"]).guide
    assert sum(row.tokens for row in read_episodes("cut")) <= 400 + 2 * 50 and len(lines("cut", "reinforce")) < 7
    train(dear_in_training, TASKS, output_dir="cut", overrides=[*capped, "spending.max_tokens=100000"])
    rows = read_episodes("cut")
    assert len(lines("cut", "reinforce")) == 7 and len(rows) == len({row.key for row in rows})
    assert json.loads(Path("cut/usage.json").read_text())["requests"] == len(rows)


@pytest.mark.parametrize("option", ["rollout.ask_every=1", "rollout.ask_after_error=true", "env=math env.data_dir=."])
def test_what_cannot_be_pipelined_is_refused(option):
    with pytest.raises(MempiError, match=r"algo\.max_staleness=0"):
        check_training(config(*RUN, *option.split()))


def test_a_stale_gradient_is_the_importance_weighted_policy_gradient():
    algo = settings("algo=grpo_coupled", "algo.kl_weight=0", "algo.group_size=4")
    guide = tiny_guide()
    groups = play(guide, algo, decide=lambda _: [False, True, True])
    sampled = [(group.speak_probability, [b.sample for b in group.branches]) for group in groups]
    shake(guide, 0.05)
    rescore(guide, groups, algo.temperature)
    found = gradient(Updater(guide, algo), groups)

    guide.zero_grad()
    tokens = sum(len(branch.ids) for group in groups for branch in group.branches)
    weights = []
    for group, (probability, samples) in zip(groups, sampled, strict=True):
        for branch, sample in zip(group.branches, samples, strict=True):
            scores = guide.score([(group.prompt, branch.ids)])
            logit = guide.head(scores.features.detach()).squeeze()
            decision = torch.nn.functional.logsigmoid(logit if sample else -logit)
            weight = min(decision.exp().item() / (probability if sample else 1 - probability), MAX_SAMPLER_WEIGHT)
            loss = -weight * branch.decision_advantage * decision / (3 * len(groups))
            for now, then, gain in zip(scores.log_probs, sample.log_probs if sample else (), branch.content_advantages):  # noqa: B905
                weights.append(math.exp(now.item() - then))
                loss = loss - min(weights[-1], MAX_SAMPLER_WEIGHT) * gain * now / tokens
            loss.backward()
    assert max(abs(weight - 1) for weight in weights) > algo.clip  # or a clip around the sampler would pass as well
    expected = {name: weight.grad for name, weight in guide.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
