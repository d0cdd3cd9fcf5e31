"""Samples hints with vLLM, on each rank's own GPU, through TRL. Untried on a real vLLM."""

from collections.abc import Sequence
from itertools import islice

import torch
from transformers import set_seed

from mempi.errors import require, require_extra
from mempi.guide.sampling import Sample
from mempi_configs.schema import AlgoConfig, SamplerConfig
from mempi_train.engines.ddp import DdpEngine


def check_vllm(screenshots: bool) -> None:
    require_extra("vllm", "vllm")
    require(not screenshots, "sampler.engine=vllm serves text guides only")


class VllmSampler:
    def __init__(self, engine: DdpEngine, algo: AlgoConfig, options: SamplerConfig) -> None:
        from mempi_train.engines.trl_internals import vllm_generation

        self._guide = guide = engine.guide
        self._temperature = algo.temperature
        limits = guide.prompt
        self._vllm = vllm_generation.VLLMGeneration(
            guide.backbone,
            engine.accelerator,
            guide.tokenizer,
            mode="colocate",
            gpu_memory_utilization=options.gpu_memory_share,
            max_model_length=limits.max_prompt_tokens + limits.max_hint_tokens,
            max_num_seqs=algo.tasks_per_step * algo.group_size,
            temperature=algo.temperature,
            max_completion_length=limits.max_hint_tokens,
            # The guide's one end token, not every one that the model ships with.
            generation_kwargs={"ignore_eos": True, "stop_token_ids": [guide.tokenizer.eos_token_id]},
        )

    def sync(self) -> None:
        """All ranks call it together, after each update."""
        self._vllm.sync_weights()

    @torch.no_grad()
    def write(self, prompts: Sequence[Sequence[int]], seed: int) -> list[Sample]:
        """A hint for each prompt. The guide scores them again, so that the gap can be logged and corrected."""
        if not prompts:
            return []
        set_seed(seed)  # TRL can give a seed only to a whole batch, which would make a group's hints alike
        _, hints, drawn, *_ = self._vllm.generate(list(map(list, prompts)), None, 1)
        tokenizer = self._guide.tokenizer
        scores = self._guide.score(list(zip(prompts, hints, strict=True)), self._temperature)
        log_probs = iter(scores.log_probs.tolist())
        # A view would be pickled for the other ranks with the whole batch's states.
        states = [each.clone() for each in scores.states.cpu().split(list(map(len, hints)))]
        samples = []
        for ids, theirs, behind in zip(hints, drawn, states, strict=True):
            ours = tuple(islice(log_probs, len(ids)))
            text = tokenizer.decode(ids, skip_special_tokens=True).strip()
            known = tuple(own if top[0] is None else top[0] for own, top in zip(ours, theirs, strict=True))
            samples.append(Sample(tuple(ids), ours, text, ids[-1] != tokenizer.eos_token_id, behind, known))
        return samples
