"""Samples hints with vLLM, on each rank's own GPU, through TRL. Untried on a real vLLM."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, set_seed

from mempi.errors import MempiError, require, require_extra
from mempi.guide.sampling import Sample
from mempi.guide.storage import SETTINGS, read_settings
from mempi.models.loading import loading, pick_device, pick_dtype
from mempi_configs.schema import AlgoConfig, SamplerConfig, TrainConfig
from mempi_train.engines.ddp import DdpEngine
from mempi_train.rl.vllm_memory import GIB, memory_share, vllm_needs

log = logging.getLogger(__name__)


def check_vllm(config: TrainConfig) -> None:
    """Finds, before any episode is paid for, what would keep vLLM from starting in Stage 2."""
    require_extra("vllm", "vllm")
    name = config.guide.model
    prompt: Any = config.guide.prompt
    has_adapter = config.guide.lora.enabled
    if config.guide.checkpoint:
        settings = read_settings(Path(config.guide.checkpoint))
        name = settings.base_model or config.guide.checkpoint
        prompt = settings.prompt
        has_adapter = bool(settings.base_model)
    require(not prompt.screenshot, "sampler.engine=vllm serves text guides only")
    device = pick_device(config.guide.device)
    if config.pilot or config.stop_after or not config.algo.steps or (config.dry_run and device.type != "cuda"):
        return  # there is no Stage 2, or this may be a login node
    require(device.type == "cuda", f"sampler.engine=vllm needs a CUDA GPU, not {device}; give sampler.engine=guide")
    with loading(name), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, trust_remote_code=False))
    weights = model.num_parameters()
    # As if each rank had one task: the least that vLLM could need, whatever their number.
    ranks = config.algo.tasks_per_step
    needs = vllm_needs(model.config, weights, prompt.max_prompt_tokens, prompt.max_hint_tokens, config.algo, ranks)
    card = torch.cuda.get_device_properties(device).total_memory
    trainers_copy = weights * (pick_dtype(config.guide.dtype, device) if has_adapter else torch.float32).itemsize
    memory_share(needs, card, card - trainers_copy, config.sampler.gpu_memory_share)


class VllmSampler:
    """A second copy of the guide's model, which vLLM holds and samples from. All ranks make it together."""

    def __init__(self, engine: DdpEngine, algo: AlgoConfig, options: SamplerConfig) -> None:
        from mempi_train.engines.trl_internals import vllm_generation

        self._guide = guide = engine.guide
        self._temperature = algo.temperature
        limits = guide.prompt
        needs = vllm_needs(
            guide.backbone.config,
            _base_weights(guide.backbone),
            limits.max_prompt_tokens,
            limits.max_hint_tokens,
            algo,
            engine.world.rollout_ranks,
        )
        torch.cuda.empty_cache()
        free, card = torch.cuda.mem_get_info(engine.accelerator.local_process_index)  # the GPU that TRL gives vLLM
        share = memory_share(needs, card, free, options.gpu_memory_share)
        log.info("vLLM takes %.1f of the GPU's %.1f GiB", share * card / GIB, card / GIB)
        self._links = TemporaryDirectory(prefix="mempi-vllm-")
        with _named_for_vllm(guide.backbone, Path(self._links.name)), _reporting_refusals():
            self._vllm = vllm_generation.VLLMGeneration(
                guide.backbone,
                engine.accelerator,
                guide.tokenizer,
                mode="colocate",
                gpu_memory_utilization=share,
                max_model_length=limits.max_prompt_tokens + limits.max_hint_tokens,
                max_num_seqs=needs.sequences,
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


def _base_weights(backbone: Any) -> int:
    """Their number without the adapters. Under ZeRO-3 a weight is empty, and keeps its size in `ds_numel`."""
    named = backbone.named_parameters()
    return sum(getattr(weight, "ds_numel", weight.numel()) for name, weight in named if ".lora_" not in name)


@contextmanager
def _named_for_vllm(backbone: Any, links: Path) -> Iterator[None]:
    """Points TRL at links to a whole guide's files, without those of its decision head and trainer.

    vLLM loads every safetensors file in the folder that the model names, and fails on a tensor that it does not know.
    """
    name = backbone.name_or_path
    if not Path(name, SETTINGS).is_file():
        yield
        return
    for path in Path(name).resolve().iterdir():
        if path.suffix != ".safetensors" or path.name.startswith("model"):
            (links / path.name).symlink_to(path)
    backbone.name_or_path = str(links)
    try:
        yield
    finally:
        backbone.name_or_path = name


@contextmanager
def _reporting_refusals() -> Iterator[None]:
    """vLLM and TRL raise ValueError for a model, a length or a memory share that they cannot work with."""
    try:
        yield
    except (ValueError, torch.OutOfMemoryError) as error:
        cause = " ".join(str(error).split())[:500]
        raise MempiError(
            f"vLLM cannot start ({cause}). sampler.gpu_memory_share sets its memory, and guide.prompt its lengths; "
            "sampler.engine=guide goes on without it"
        ) from error
