"""TRL's real integration, with a stand-in for the engine, which needs a GPU: it has its own weights, as vLLM does."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import config, read_jsonl

from mempi.models.tiny import tiny_model
from mempi_train import preflight
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.engines.trl_internals import vllm_generation
from mempi_train.pipeline import run_training
from mempi_train.rl.vllm_sampler import VllmSampler


class Engine:
    def __init__(self, error=0.0, **_):
        self.model, self.error, self.generator = tiny_model(), error, torch.Generator().manual_seed(0)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))

    def load_weights(self, named):
        for name, weight in named:
            self.model.get_parameter(name).data.copy_(weight)

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, **_):
        return [self._one(prompt["prompt_token_ids"], sampling_params) for prompt in prompts]

    def _one(self, prompt, options):
        ids, logprobs = [], []
        while len(ids) < options.max_tokens and ids[-1:] != options.stop_token_ids:
            scores = (self.model(torch.tensor([prompt + ids])).logits[0, -1] / options.temperature).log_softmax(-1)
            ids.append(int(torch.multinomial(scores.exp(), 1, generator=self.generator)))
            logprobs.append({ids[-1]: SimpleNamespace(logprob=scores[ids[-1]].item() + self.error, rank=1)})
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=logprobs)])


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.setattr(preflight, "check_vllm", lambda _: None)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda **_: True)
    monkeypatch.setattr(vllm_generation, "SamplingParams", SimpleNamespace, raising=False)
    monkeypatch.setattr("os.environ", dict(os.environ))  # TRL sets a launcher's variables

    def run(name, *overrides, error=0.0):
        monkeypatch.setattr(vllm_generation, "LLM", partial(Engine, error), raising=False)
        options = "sampler.engine=vllm", "memories=[]", "guide.prompt.max_hint_tokens=4", "algo.learning_rate=1e-2"
        options += "distill.enabled=false", "algo.imitation_weight=0"  # no hint of the bank is so short
        run_training(config("experiment=smoke", f"output_dir={name}", *options, *overrides))
        return [row for row in read_jsonl(f"{name}/metrics.jsonl") if row["stage"] == "reinforce"]

    return run


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_the_sampler_has_the_trainers_weights_after_each_update(algo, steps):
    assert all(row["log_prob_gap"] < 1e-4 for row in steps("run", f"algo={algo}"))


@pytest.mark.parametrize("started", [True, False])
def test_a_started_vllm_is_cleaned_up_before_the_baselines_train(started, monkeypatch):
    cleaned = []
    state = SimpleNamespace(
        model_parallel_is_initialized=lambda: started, cleanup_dist_env_and_memory=lambda: cleaned.append(True)
    )
    monkeypatch.setitem(sys.modules, "vllm.distributed.parallel_state", state)
    monkeypatch.setattr("os.environ", {**os.environ, "LOCAL_RANK": "0"})
    ProcessGroup().close()
    assert bool(cleaned) == started == ("LOCAL_RANK" not in os.environ)


def test_stale_weights_would_show(steps, monkeypatch):
    monkeypatch.setattr(VllmSampler, "sync", lambda _: None)
    assert steps("run")[-1]["log_prob_gap"] > 1e-2


def test_a_gap_is_logged_and_corrected(steps):
    plain = (
        "algo=grpo_coupled",
        "algo.waive_length_on_failure=false",
        "algo.group_size=8",
        "algo.entropy_weight=0",
        "algo.kl_weight=0",
        "algo.imitation_weight=0",
    )
    exact, biased = steps("exact", *plain)[0], steps("biased", *plain, error=0.5)[0]
    assert biased["log_prob_gap"] == pytest.approx(0.5, abs=1e-4) and exact["grad_norm"] > 0
    assert biased["grad_norm"] == pytest.approx(exact["grad_norm"] * torch.tensor(-0.5).exp().item(), rel=1e-3)
