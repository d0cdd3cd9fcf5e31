"""The GPU memory of each part of a run, from its config alone. The sums are in `mempi.sizing`."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mempi.errors import MempiError, require
from mempi.finetuning.engine import MICRO_BATCH_TOKENS
from mempi.guide.backbone import Lora
from mempi.guide.batching import GPU_SCORING_TOKENS
from mempi.guide.storage import read_settings
from mempi.learner.groups import MAX_TARGETS
from mempi.llm.local_model import WRITING_BATCHES, default_batch_tokens
from mempi.memory.expert_iteration.memory import TASKS_AT_ONCE
from mempi.memory.memory_r1.forms import CHOOSING_PROMPT_TOKENS, LEAST_WEIGHTS_TO_WRITE, WRITING_PROMPT_TOKENS
from mempi.memory.parammem.prefix import PROJECTION_WIDTH
from mempi.models.gpus import usable_gpus
from mempi.sizing.peak_memory import GIB, Model, Sharding, between_steps_bytes, generating_bytes, with_overhead
from mempi.sizing.shapes import Shape, shape_of
from mempi.sizing.workloads import ANY_NUMBER, Workload
from mempi.utils.files import read_json
from mempi_configs.plugins import target_of
from mempi_configs.schema import GrpoConfig, TrainConfig
from mempi_train.rl.vllm_memory import vllm_needs

CARDS_GB = (16, 24, 40, 48, 80, 141)
USUAL_CARD_GB = 80  # assumed, with USUAL_RANKS, on a machine that has no GPU
USUAL_RANKS = 8
USABLE_SHARE = 0.92  # in GiB, of a card's nominal GB: a 48 GB card with error correction shows under 45
BANK_HINTS = 4  # assumed for each prompt of the bank
BASELINE_BATCH = 8  # prompts in a step of a baseline's fine-tuning
CUE_TOKENS = 8  # an answer's share of Memory-R1's option and of the cue after it, which a group has in common

Options = Mapping[str, Any]


def nominal_bytes(gigabytes: int) -> int:
    """The least that a card sold with that many GB has."""
    return int(USABLE_SHARE * gigabytes * GIB)


def gpu_memory_lines(config: TrainConfig) -> Iterator[str]:
    """The largest part and then every part, for this machine's first GPU, or a usual one if it has none."""
    gpus = usable_gpus()
    card = torch.cuda.get_device_properties(0).total_memory if gpus else nominal_bytes(USUAL_CARD_GB)
    ranks = (config.distributed.num_processes or gpus or USUAL_RANKS) * config.distributed.num_nodes
    estimate = GpuEstimate(config, ranks)
    try:
        parts = {name: with_overhead(size) / GIB for name, size in estimate.parts(card).items()}
    except MempiError as error:
        yield f"GPU memory: unknown, as {error}"
        return
    largest = max(parts, key=parts.__getitem__)
    least = next((size for size in CARDS_GB if estimate.fits(nominal_bytes(size))), None)
    advice = f"cards of {least} GB would do" if least else f"no card of up to {CARDS_GB[-1]} GB would do"
    cards = f"{ranks} × {card / GIB:.0f} GiB" if gpus else f"{ranks} × {USUAL_CARD_GB} GB"
    yield f"GPU memory: about {parts[largest]:.0f} GiB at most, for {largest}, on {cards}; {advice}"
    yield "  " + ", ".join(f"{name} {size:.0f}" for name, size in parts.items())
    if estimate.uncounted:
        yield f"  not counted, as their size is unknown: {', '.join(sorted(estimate.uncounted))}"
    if gpus and not estimate.fits(card):
        yield "warning: that is more than this machine's GPU has; docs/clusters.md lists what lowers it"


class GpuEstimate:
    """Bytes of tensors on rank 0's GPU, which also fits the baselines, with every prompt and hint at its limit."""

    def __init__(self, config: TrainConfig, ranks: int) -> None:
        self._config = config
        self._sharding = Sharding(config.distributed.strategy, ranks, config.distributed.offload)
        self._shape_of = cache(shape_of)
        self.uncounted: set[str] = set()  # options whose models `parts` could not size

    def fits(self, card: int) -> bool:
        """Whether every part fits a GPU of that many bytes. Batches grow with the card, and so does the estimate."""
        return with_overhead(max(self.parts(card).values())) <= card

    def parts(self, card: int) -> dict[str, float]:
        """The peak of each stage, and of each memory that loads a model, a local agent's model included."""
        config = self._config
        guide = self._guide(card)
        agent = self._local_bytes("agent", config.agent, card)
        collection = agent + self._local_bytes("hinter", config.hinter.get("model"), card)
        parts = {"collection": collection} if collection else {}
        parts |= {name: agent + size for name, size in self._stages(guide).items()}
        if config.eval_agent:
            agent = self._local_bytes("eval_agent", config.eval_agent, card)
        if not config.stop_after:
            parts |= {name: agent + size for name in config.compared if (size := self._memory_bytes(name, guide))}
        return parts or {"collection": 0.0}

    def _stages(self, guide: Workload) -> dict[str, float]:
        config = self._config
        algo = config.algo
        options = config.distributed
        budget = algo.micro_batch_tokens
        long_only = budget if options.checkpoints_long_micro_batches else float("inf")
        above = 0 if options.gradient_checkpointing else long_only
        ranks = self._sharding.ranks
        stages = {}
        if config.distill.enabled and config.stop_after != "bank":
            prompts = -(-config.distill.batch_size // ranks)
            stages["Stage 1"] = guide.training_bytes(prompts, BANK_HINTS, budget, above, self._sharding)
        if not algo.steps or config.stop_after:
            return stages
        reference = bool(algo.kl_weight) and not algo.learns_from_table
        players = min(options.players or ranks, ranks)
        held = between_steps_bytes(guide.model, self._sharding, reference)
        tasks, hints = algo.tasks_per_step, algo.group_size
        if isinstance(algo, GrpoConfig) and algo.learns_from_table:
            tasks, hints = algo.replay_batch_size, MAX_TARGETS
        prompts = -(-tasks // ranks)
        update = guide.training_bytes(prompts, hints, budget, above, self._sharding, reference)
        sampling = guide.sampling_bytes(-(-algo.tasks_per_step // players), algo.hints_for_a_task)
        vllm = self._vllm_bytes(guide, players) if config.sampler.engine == "vllm" else 0
        return stages | {
            "Stage 2 sampling": vllm + held + sampling,
            "Stage 2 update": vllm + update,
            "Stage 2 validation": vllm + held + guide.sampling_bytes(),
        }

    def _vllm_bytes(self, guide: Workload, players: int) -> float:
        """It keeps them from Stage 2's start to its end. The guide still reads each prompt, to decide."""
        shape = guide.model.shape
        if share := self._config.sampler.gpu_memory_share:
            return share * guide.card_bytes
        limits = guide.prompt_tokens, guide.hint_tokens
        return vllm_needs(shape.config(), shape.weights, *limits, self._config.algo, players).bytes_on(guide.card_bytes)

    def _guide(self, card: int) -> Workload:
        options = self._config.guide
        name = options.model
        prompt: Any = options.prompt
        lora = Lora(options.lora.rank, modules=tuple(options.lora.modules)) if options.lora.enabled else None
        if options.checkpoint:
            settings = read_settings(Path(options.checkpoint))
            name = settings.base_model or options.checkpoint
            prompt = settings.prompt
            lora = _saved_lora(Path(options.checkpoint)) if settings.base_model else None
        model = Model.with_lora(self._shape(name), lora, _number_bytes(options.dtype))
        return Workload(model, prompt.max_prompt_tokens, prompt.max_hint_tokens, card)

    def _memory_bytes(self, name: str, guide: Workload) -> float:
        try:
            kinds, options = _resolved(self._config.memory[name])
            own = self._baseline_bytes(kinds, options, guide)
        except (KeyError, MempiError, TypeError, ValueError):  # wrong options are named by the dry run's own checks
            self.uncounted.add(f"memory.{name}")
            return 0
        if "llm" not in options:
            return own
        return own + self._local_bytes(f"memory.{name}.llm", options["llm"] or self._config.llm, guide.card_bytes)

    def _baseline_bytes(self, kinds: set[str], options: Options, guide: Workload) -> float:
        """`kinds` names the memory's class and its bases. One that is built on none of these loads no guide."""
        if "ParamAgent" in kinds:
            return self._baseline_bytes(*_resolved(options["module"]), guide)
        if "GuideMemory" in kinds:
            return guide.model.weight_bytes + guide.sampling_bytes()
        if "Consolidating" in kinds:
            return _fitting_bytes(guide, BANK_HINTS)
        if "ExpertIteration" in kinds:
            exploring = guide.model.weight_bytes + guide.sampling_bytes(TASKS_AT_ONCE, options["samples"])
            return max(exploring, _fitting_bytes(guide, BANK_HINTS))
        if not kinds & {"ParamMem", "Peam", "MemoryR1"}:
            return 0
        shape = self._shape(options["model"])
        model = Model.with_lora(shape, Lora(options.get("rank", Lora.rank)), _number_bytes(options["dtype"]))
        if "MemoryR1" in kinds:
            return _memory_r1_bytes(model, options, guide.card_bytes)
        if options.get("adapter") == "prefix":
            model = replace(model, trained=PROJECTION_WIDTH * 2 * shape.layers * shape.kv_width)
        work = Workload(model, options["max_prompt_tokens"], options["max_tokens"], guide.card_bytes)
        if "Peam" in kinds:  # it trains on a right and a wrong action, and scores actions a pass at a time
            scoring = model.weight_bytes + generating_bytes(model, GPU_SCORING_TOKENS)
            return max(scoring, _fitting_bytes(work, 2, writes=1))
        rounds = options["teaching_rounds"]
        samples = options["teaching_samples"] if (rounds if isinstance(rounds, int) else any(rounds)) else 1
        return max(model.weight_bytes + work.sampling_bytes(hints_each=samples), _fitting_bytes(work, BANK_HINTS))

    def _local_bytes(self, label: str, node: Any, card: int) -> float:
        """Of a frozen model that runs in this process. An endpoint takes nothing, and the user's own code is unseen."""
        if not isinstance(node, dict) or "_target_" not in node:
            return 0
        try:
            kinds, options = _resolved(node)
            if not kinds & {"LocalAgent", "LocalModel"} or options.get("device") == "cpu":
                return 0
            model = Model(self._shape(options.get("name") or options["model"]), _number_bytes(options.get("dtype")))
            batch_tokens = options["batch_tokens"] or default_batch_tokens(
                model.shape.config(), model.number_bytes, card
            )
            writing = generating_bytes(model, WRITING_BATCHES * batch_tokens)
            return model.weight_bytes + writing + options.get("prefix_cache_mib", 0) * 2**20
        except (KeyError, MempiError, TypeError, ValueError):
            self.uncounted.add(label)
            return 0

    def _shape(self, name: str) -> Shape:
        shape = self._shape_of(name)
        if shape is None:
            raise MempiError(f"the config of {name} cannot be read")
        return shape


def _fitting_bytes(work: Workload, hints_each: int, writes: int = ANY_NUMBER) -> float:
    """A baseline is fine-tuned on one GPU, with long passes checkpointed, and then writes for `writes` prompts."""
    training = work.training_bytes(BASELINE_BATCH, hints_each, MICRO_BATCH_TOKENS, MICRO_BATCH_TOKENS)
    return max(training, work.model.weight_bytes + work.sampling_bytes(writes))


def _memory_r1_bytes(model: Model, options: Options, card: int) -> float:
    """In the one-token form a group's answers share every node of their tree; written ones share only the prompt."""
    writes = model.shape.weights >= LEAST_WEIGHTS_TO_WRITE if options["writes"] is None else options["writes"]
    if not writes:
        return _fitting_bytes(Workload(model, CHOOSING_PROMPT_TOKENS - 1, 1, card), 1)
    work = Workload(model, WRITING_PROMPT_TOKENS, CUE_TOKENS + options["max_tokens"], card)
    sampling = model.weight_bytes + work.sampling_bytes(options["tasks_per_step"], options["group_size"])
    return max(sampling, _fitting_bytes(work, options["group_size"]))


def _resolved(node: Any) -> tuple[set[str], Options]:
    """The names of a plug-in's class and its bases, and its options with their defaults."""
    target = target_of("it", node)
    if not inspect.isclass(target):
        return set(), {}
    defaults = {name: each.default for name, each in inspect.signature(target).parameters.items()}
    given = {name: None if default is inspect.Parameter.empty else default for name, default in defaults.items()}
    return {kind.__name__ for kind in target.__mro__}, given | node


def _saved_lora(folder: Path) -> Lora:
    require((folder / "adapter_config.json").is_file(), f"{folder} has no adapter_config.json")
    return Lora(read_json(folder / "adapter_config.json").get("r", Lora.rank))


def _number_bytes(dtype: str | None) -> int:
    return 4 if dtype == "float32" else 2
