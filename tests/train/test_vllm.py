"""TRL's real integration, with a stand-in for the engine, which needs a GPU: it has its own weights, as vLLM does."""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import variant
from helpers import ON_POLICY, config, read_jsonl
from safetensors.torch import load_file
from transformers import Qwen2Config

from mempi import MempiError
from mempi.models.tiny import tiny_model, tiny_tokenizer
from mempi_configs.keys import identity
from mempi_train import preflight
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.engines.trl_internals import vllm_generation
from mempi_train.launching import run_training
from mempi_train.rl import vllm_sampler
from mempi_train.rl.vllm_memory import GIB, memory_share, vllm_needs
from mempi_train.rl.vllm_sampler import VllmSampler

# Qwen2.5-7B-Instruct
SEVEN_B = Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
WEIGHTS = 7_615_616_512


class Engine:
    def __init__(self, error=0.0, **options):
        if options["max_model_len"] > 10**5:
            raise ValueError("User-specified max_model_len is greater than\nthe derived max_model_len")
        assert 2 < 80 * options["gpu_memory_utilization"] < 3  # the fixed allowance, and little else
        self.model, self.error, self.generator = tiny_model(), error, torch.Generator().manual_seed(0)
        for path in Path(options["model"]).glob("*.safetensors"):  # vLLM reads them all, and knows only its own names
            self.load_weights(load_file(path).items())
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
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60 * GIB, 80 * GIB))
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


@pytest.mark.parametrize("algo", [[ON_POLICY], ["algo=ppo", "algo.replayed_tasks=0"]], ids=" ".join)
def test_the_sampler_has_the_trainers_weights_after_each_update(algo, steps):
    assert all(row["log_prob_gap"] < 1e-4 for row in steps("run", *algo))


def test_the_default_learner_takes_its_candidates_from_the_sampler(steps, monkeypatch):
    asked = []
    write = VllmSampler.write
    monkeypatch.setattr(VllmSampler, "write", lambda *given: asked.append(len(given[1])) or write(*given))
    assert len(steps("run")) == 2 and asked == [4, 4]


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
    assert steps("run", ON_POLICY)[-1]["log_prob_gap"] > 1e-2


def test_a_gap_is_logged_and_corrected(steps):
    plain = (
        "algo=grpo_coupled",
        "algo.group_size=8",
        "algo.entropy_weight=0",
        "algo.kl_weight=0",
        "algo.imitation_weight=0",
    )
    exact, biased = steps("exact", *plain)[0], steps("biased", *plain, error=0.5)[0]
    assert biased["log_prob_gap"] == pytest.approx(0.5, abs=1e-4) and exact["grad_norm"] > 0
    assert biased["grad_norm"] == pytest.approx(exact["grad_norm"] * torch.tensor(-0.5).exp().item(), rel=1e-3)


def test_a_whole_guide_is_loaded_without_its_decision_head(steps):
    stage_one = "distill.enabled=true", "distill.epochs=1", "guide.prompt.max_hint_tokens=64"
    few = ON_POLICY, "algo.steps=1", "algo.tasks_per_step=1", "algo.group_size=2"
    (row,) = steps("run", "guide.lora.enabled=false", *stage_one, *few)
    assert row["log_prob_gap"] < 1e-4 and Path("run/distilled/model.safetensors").exists()


def test_what_vllm_refuses_is_one_message(steps):
    with pytest.raises(MempiError, match=r"vLLM cannot start .*greater than the derived.*sampler\.engine=guide"):
        steps("run", "guide.prompt.max_prompt_tokens=200000")


def needs_of(prompt_tokens=4096, ranks=1):
    algo = SimpleNamespace(tasks_per_step=16, group_size=4)
    return vllm_needs(SEVEN_B, WEIGHTS, prompt_tokens, 96, algo, ranks)


@pytest.mark.parametrize("gib", [40, 48, 80, 141])
@pytest.mark.parametrize("prompt_tokens", [1024, 32768])
def test_the_share_holds_the_weights_and_a_prompt_and_leaves_the_trainer_room(gib, prompt_tokens):
    free = gib * GIB - 2 * WEIGHTS
    taken = memory_share(needs_of(prompt_tokens), gib * GIB, free) * gib * GIB
    assert 2 * WEIGHTS + 57_344 * (prompt_tokens + 96) + 2 * GIB < taken < free - 4 * GIB


def test_the_cache_follows_a_ranks_part_of_the_step():
    alone, of_eight = (needs_of(ranks=ranks).bytes_on(80 * GIB) for ranks in (1, 8))
    assert alone - of_eight == pytest.approx(14 * (4096 + 4 * 96) * 57_344, rel=0.07)


@pytest.mark.parametrize(
    ("gib", "given", "message"),
    [
        (24, None, r"14\.2 of them for its own copy.*leaves 9\.8 of the GPU's 24\.0 GiB.*sampler\.engine=guide"),
        (40, 0.3, r"0\.3 is 12\.0 GiB, but vLLM's weights.*gpu_memory_share=null"),
        variant(40, 0.9, r"0\.9 is 36\.0 GiB, but the trainer leaves 25\.8"),
    ],
)
def test_a_share_that_cannot_work_is_refused_before_any_episode(gib, given, message, monkeypatch):
    SEVEN_B.save_pretrained("7b")
    tiny_tokenizer().save_pretrained("7b")
    monkeypatch.setattr(vllm_sampler, "require_extra", lambda *_: None)
    monkeypatch.setattr(vllm_sampler, "pick_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * GIB))
    options = "guide.model=7b", "guide.dtype=bfloat16", f"sampler.gpu_memory_share={given or 'null'}"
    with pytest.raises(MempiError, match=message):
        preflight.check_training(config("sampler.engine=vllm", *options))


def test_without_a_gpu_only_a_dry_run_goes_on(monkeypatch):
    monkeypatch.setattr(vllm_sampler, "require_extra", lambda *_: None)
    options = "experiment=smoke", "sampler.engine=vllm", "guide.device=cpu"
    preflight.check_training(config(*options, "dry_run=true"))
    with pytest.raises(MempiError, match="needs a CUDA GPU, not cpu"):
        preflight.check_training(config(*options))


def test_a_given_share_is_kept_and_is_no_part_of_a_runs_identity():
    assert memory_share(needs_of(), 80 * GIB, 60 * GIB, 0.3) == 0.3
    assert identity({"sampler": {"gpu_memory_share": 0.3}}) == identity({"sampler": {"gpu_memory_share": None}})
