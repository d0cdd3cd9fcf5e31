"""The guide: decides whether to speak, then writes the hint."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mempi.errors import require
from mempi.guide import storage
from mempi.guide.backbone import Lora, load_backbone
from mempi.guide.batching import hint_share, micro_batches, prompt_batch_tokens, scoring_tokens
from mempi.guide.head import LinearHead
from mempi.guide.prefix_trees import PromptHintPairs, tree_tokens
from mempi.guide.prompt import PromptFormat
from mempi.guide.sampling import Prefill, Sample
from mempi.guide.scoring import Scores, join_scores, score_plain, score_tree
from mempi.guide.token_loops import Drawing
from mempi.guide.tree_support import TreeSupport, tree_support
from mempi.guide.vision import Vision
from mempi.models.attention import avoid_cudnn_attention, use_layouts
from mempi.models.cuda_graphs import StepRepeater
from mempi.models.fused_layers import fuse_layers
from mempi.models.gpus import gpu_bytes
from mempi.models.loading import load_processor, load_tokenizer, pick_device, pick_dtype
from mempi.models.positions import position_limit
from mempi.models.tokens import length_batches
from mempi.types import Guidance
from mempi.utils.images import Screenshot, image_bytes
from mempi.utils.progress import Progress
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed

Shown = tuple[str, str] | tuple[str, str, Screenshot | None]


class Guide(nn.Module):
    """The policy that mempi trains: a language model that writes hints, with a head that decides whether to speak.

    For users: `from_pretrained`, `save_pretrained`, `advise`, `advise_batch` and `threshold`. The rest serves training.
    """

    def __init__(self, backbone: Any, source: str, prompt: PromptFormat, precision: torch.dtype) -> None:
        """`source` is the model or folder that has the tokenizer."""
        super().__init__()
        self.vision = Vision(backbone, load_processor(source), prompt.screenshot_pixels) if prompt.screenshot else None
        tokenizer = self.vision.processor.tokenizer if self.vision else load_tokenizer(source)
        templated = self.vision or tokenizer.chat_template
        require(
            templated or not prompt.chat,
            "guide.prompt.chat is set, but the model has no template; give guide.prompt.chat=false",
        )
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.precision = precision
        self.head = LinearHead(backbone.get_output_embeddings().weight.shape[1]).to(backbone.device)
        self.threshold = 0.5  # it speaks when its speak probability is at least this
        self.task_pattern: str | None = None  # with which the proxy reads a request, as its training read the logs
        self.gpu_bytes = gpu_bytes(backbone.device)
        # Keys take the precision of the embedding, which is float32 under full fine-tuning.
        self._cache_number_bytes = backbone.get_input_embeddings().weight.element_size()
        self.batch_tokens = prompt_batch_tokens(backbone.config, self._cache_number_bytes, self.gpu_bytes)
        self.step_repeater = StepRepeater()
        fuse_layers(backbone)
        avoid_cudnn_attention()
        self._takes_layouts = use_layouts(backbone)
        self.eval()

    @property
    def prompt(self) -> PromptFormat:
        """The template and the token limits, which are held to what the model can read whenever they are set."""
        return self._prompt

    @prompt.setter
    def prompt(self, prompt: PromptFormat) -> None:
        self._prompt = prompt.within(position_limit(self.backbone))

    @classmethod
    def create(
        cls, model: str, prompt: PromptFormat, lora: Lora | None, device: str = "auto", dtype: str = "auto"
    ) -> "Guide":
        """An untrained guide. Without `lora`, all the weights are trained."""
        place = pick_device(device)
        precision = pick_dtype(dtype, place)
        return cls(load_backbone(model, lora, place, precision, prompt.screenshot), model, prompt, precision)

    @classmethod
    def from_pretrained(cls, path: str | Path, device: str = "auto", dtype: str = "auto") -> "Guide":
        """Opens an exported guide or a checkpoint."""
        folder = Path(path)
        place = pick_device(device)
        precision = pick_dtype(dtype, place)
        settings = storage.read_settings(folder)
        backbone = storage.read_backbone(folder, settings, place, precision)
        guide = cls(backbone, str(folder), settings.prompt, precision)
        storage.read_head(folder, guide.head)
        guide.threshold = settings.threshold
        guide.task_pattern = settings.task_pattern
        return guide

    def save_pretrained(self, path: str | Path) -> None:
        """Writes a folder that `from_pretrained` opens. It replaces an earlier guide, and refuses other contents."""
        reader = self.vision.processor if self.vision else self.tokenizer
        storage.write(Path(path), self.backbone, reader, self.head, self.prompt, self.threshold, self.task_pattern)

    def advise(self, task: str, observation: str = "", screenshot: Screenshot | None = None) -> Guidance:
        """A greedy hint for one task, or silence, with the probability of speaking.

        A `screenshot` is a file, its bytes or a PIL image. A text guide ignores it.
        """
        return self.advise_batch([(task, observation, screenshot)])[0]

    def advise_batch(
        self, inputs: Sequence[Shown], threshold: float | None = None, temperature: float = 0.0, seed: int = 0
    ) -> list[Guidance]:
        """Guidance for each (task, observation), with or without a screenshot. A `threshold` of 0 always speaks."""
        return [guidance for guidance, _ in self.advise_with_likelihood(inputs, threshold, temperature, seed)]

    def advise_with_likelihood(
        self, inputs: Sequence[Shown], threshold: float | None = None, temperature: float = 0.0, seed: int = 0
    ) -> list[tuple[Guidance, float]]:
        """`advise_batch`, with each hint's probability at that temperature, or at 1 if it is greedy."""
        threshold = self.threshold if threshold is None else threshold
        askers = defaultdict(list)
        for index, prompt in enumerate(encoded := self.encode_all(inputs)):
            askers[tuple(prompt)].append(index)
        prompts = list(askers)
        lengths = [self.batch_share(len(prompt), len(askers[prompt])) for prompt in prompts]
        guidance = dict[int, Guidance]()
        likelihoods = defaultdict[int, float](float)
        progress = Progress("writing hints", len(encoded))
        for batch in length_batches(lengths, self.batch_tokens):
            prefill = self.prefill([prompts[place] for place in batch])
            probabilities = self.speak_probabilities(prefill.features)
            rows = {index: row for row, place in enumerate(batch) for index in askers[prompts[place]]}
            speaking = {index: row for index, row in rows.items() if probabilities[row] >= threshold}
            samples = self.write(prefill, list(speaking.values()), temperature, derive_seed(seed, len(guidance)))
            hints = {index: sample.text for index, sample in zip(speaking, samples, strict=True)}
            guidance.update(
                {index: Guidance(hints.get(index) or None, probabilities[row]) for index, row in rows.items()}
            )
            likelihoods.update(zip(speaking, (math.exp(sum(each.log_probs)) for each in samples), strict=True))
            progress.advance(len(rows))
            del prefill  # its cache must be gone before the next is made
        return [(guidance[index], likelihoods[index]) for index in range(len(encoded))]

    def encode(self, task: str, observation: str, screenshot: Screenshot | None = None) -> list[int]:
        """The prompt's token ids, with the observation shortened to fit."""
        if not self.vision:
            return self.prompt.encode(self.tokenizer, task, observation)
        wrap = partial(self.vision.encode, screenshot=None if screenshot is None else image_bytes(screenshot))
        return self.prompt.encode(self.tokenizer, task, observation, wrap)

    def encode_all(self, inputs: Sequence[Shown]) -> list[list[int]]:
        """`encode` for each input, with progress lines."""
        prompts = []
        progress = Progress("reading prompts", len(inputs))
        for shown in inputs:
            prompts.append(self.encode(*shown))
            progress.advance()
        return prompts

    def batch_share(self, prompt_tokens: int, hints: int = 1) -> int:
        """How many of a batch's `batch_tokens` a prompt takes. On a GPU, where memory is the limit, its hints count."""
        if not self.gpu_bytes:
            return prompt_tokens
        each_hint = hint_share(self.backbone.config, self._cache_number_bytes, self.prompt.max_hint_tokens)
        return prompt_tokens + hints * each_hint

    @torch.no_grad()
    @timed("writing hints")
    def prefill(self, prompts: Sequence[Sequence[int]]) -> Prefill:
        """Reads a batch of prompts, without gradients, for `speak_probabilities` and `write` to go on from."""
        return Prefill(self._run, prompts, self._like, lambda: self.trees)

    @torch.no_grad()
    def speak_probabilities(self, features: Tensor) -> list[float]:
        """The decision head's probability of speaking, for each row of `features` [prompts, width]."""
        return list(self.head(features).sigmoid().tolist())

    @torch.no_grad()
    @timed("writing hints")
    def write(self, prefill: Prefill, owners: Sequence[int], temperature: float = 0.0, seed: int = 0) -> list[Sample]:
        """Samples one hint for each entry of `owners`, an index into the prefill's prompts. Uses the prefill up."""
        generator = torch.Generator().manual_seed(seed)
        drawing = Drawing(self.tokenizer.eos_token_id, self.prompt.max_hint_tokens, temperature, generator)
        return prefill.write(owners, self.tokenizer, drawing, self.step_repeater)

    @torch.no_grad()
    @timed("writing hints")
    def likeliest(self, prefill: Prefill, widths: Sequence[int]) -> list[list[str]]:
        """The hints of a beam search of that width, for each of the prefill's prompts. Uses the prefill up."""
        return prefill.likeliest(widths, self.tokenizer, self.prompt.max_hint_tokens)

    def score(
        self, branches: PromptHintPairs, temperature: float = 1.0, model: Callable[..., Any] | None = None
    ) -> Scores:
        """Log-probabilities, entropies and hidden states of any number of (prompt, hint) pairs, with gradients.

        `model` stands in for the backbone: a trainer's wrapper around it, or the KL reference.
        """
        cuts = self.micro_batches(branches, scoring_tokens(self.backbone.device))
        return join_scores([self.score_once(branches[cut], temperature, model) for cut in cuts])

    def micro_batches(self, branches: PromptHintPairs, tokens: int, ranks: int = 1) -> list[slice]:
        """Slices of the branches that each take one forward pass, aiming at no more than `tokens` tokens."""
        return micro_batches(branches, tokens, self.trees.limit, ranks)

    def score_once(
        self, branches: PromptHintPairs, temperature: float = 1.0, model: Callable[..., Any] | None = None
    ) -> Scores:
        """`score` in exactly one forward pass, for one of `micro_batches`."""
        forward = partial(self._run, model)
        if len(branches) == 1 and tree_tokens(branches) > self.trees.limit:
            return score_plain(forward, branches, temperature, self._like)
        return score_tree(forward, branches, temperature, self._like, self.trees.dense)

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """The backbone's parameters that take gradients, by name. The decision head's are not among them."""
        return {name: weight for name, weight in self.backbone.named_parameters() if weight.requires_grad}

    @property
    def _like(self) -> Tensor:
        """An empty tensor that carries the device and the precision."""
        return torch.empty(0, dtype=self.precision, device=self.backbone.device)

    @cached_property
    def trees(self) -> TreeSupport:
        """How the model takes a prefix tree. The first use runs the model."""
        return tree_support(self._run, self.backbone.config.get_text_config(), self._like, self._takes_layouts)

    def _run(self, model: Callable[..., Any] | None = None, **inputs: Any) -> Any:
        # A pass uses each weight once, so autocast's cache would only hold a second copy of the trained ones.
        is_cast = self.precision == torch.bfloat16
        casting = torch.autocast(self.backbone.device.type, torch.bfloat16, enabled=is_cast, cache_enabled=False)
        with casting, self.vision.showing(inputs) if self.vision else nullcontext(inputs) as shown:
            return (self.backbone if model is None else model)(**shown)
