"""A frozen Hugging Face model, causal or seq2seq, that completes conversations and scores candidate replies."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from mempi.agents.prefix_cache import PrefixCache
from mempi.agents.ranking import score_candidates
from mempi.agents.score_cache import ScoreCache
from mempi.errors import require
from mempi.models.fused_layers import fuse_layers
from mempi.models.loading import is_seq2seq, load_model, load_tokenizer, pick_device, pick_dtype
from mempi.models.tokens import encode_chat, encode_text, length_batches, pad
from mempi.types import Messages, Reply
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest

# Generation reads every weight for each token, so it pays to take larger batches than scoring does.
WRITING_BATCHES = 4


class LocalModel:
    """A `LanguageModel` that runs in this process, and can also score given replies.

    `cache` is the path of a file that keeps scores and greedy replies between runs. `prefix_cache_mib` bounds the KV
    cache of recent prompts.
    """

    def __init__(
        self,
        name: str,
        device: str = "auto",
        dtype: str = "auto",
        batch_tokens: int = 1024,
        cache: str | None = None,
        prefix_cache_mib: float = 0,
    ) -> None:
        require(batch_tokens > 0, f"batch_tokens must be above 0, not {batch_tokens}")
        self.name = name
        self.batch_tokens = batch_tokens
        self.device = pick_device(device)
        self.dtype = pick_dtype(dtype, self.device)
        self.seq2seq = is_seq2seq(name)
        self.tokenizer = load_tokenizer(name)
        self._scores = ScoreCache(cache)
        self._prefixes = PrefixCache(prefix_cache_mib)

    @cached_property
    def model(self) -> Any:
        """The frozen Hugging Face model, loaded on first use."""
        model = load_model(self.name, self.device, self.dtype).requires_grad_(False)
        fuse_layers(model)
        # Keep the model's stop tokens, and drop the sampling settings that it ships with.
        shipped = model.generation_config
        model.generation_config = GenerationConfig(
            eos_token_id=self.tokenizer.eos_token_id if shipped.eos_token_id is None else shipped.eos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
            decoder_start_token_id=shipped.decoder_start_token_id,
        )
        return model

    def encode(self, messages: Messages) -> list[int]:
        """A conversation's token ids: by the chat template, or without one as the messages' texts joined."""
        if self.tokenizer.chat_template:
            return encode_chat(self.tokenizer, messages)
        text = "\n\n".join(message["content"] for message in messages)
        return encode_text(self.tokenizer, text if self.seq2seq else text + "\n", special=True)

    def complete(
        self, conversations: Sequence[Messages], *, max_tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> list[Reply]:
        """A reply to each conversation. At temperature 0, replies are cached."""
        prompts = [self.encode(messages) for messages in conversations]
        if temperature:
            texts = self._generate(prompts, max_tokens, temperature, seed)
        else:
            keys = [digest(self.name, self.dtype, max_tokens, prompt) for prompt in prompts]
            new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if not self._scores.get(key)}
            for key, text in zip(new, self._generate(list(new.values()), max_tokens, 0.0, 0), strict=True):
                self._scores.put(key, {text: 0.0})
            texts = [next(iter(self._scores.get(key))) for key in keys]
        return [Reply(text, self.count(messages, text)) for messages, text in zip(conversations, texts, strict=True)]

    def count(self, messages: Messages, reply: str) -> int:
        """How many tokens the prompt and the reply have together."""
        return len(self.encode(messages)) + len(encode_text(self.tokenizer, reply))

    def score(self, conversations: Sequence[Messages], candidates: Sequence[Sequence[str]]) -> list[list[float]]:
        """The log-likelihood of each candidate as the whole reply."""
        prompts = [self.encode(messages) for messages in conversations]
        keys = [digest(self.name, self.dtype, prompt) for prompt in prompts]
        known = {key: self._scores.get(key) for key in keys}
        wanted: dict[str, dict[str, list[int]]] = {}
        for key, options in zip(keys, candidates, strict=True):
            for option in options:
                if option not in known[key]:
                    ids = [*encode_text(self.tokenizer, option), self.tokenizer.eos_token_id]
                    wanted.setdefault(key, {})[option] = ids

        prompt_of = dict(zip(keys, prompts, strict=True))
        pending = list(wanted)
        for batch in length_batches([len(prompt_of[key]) for key in pending], self.batch_tokens):
            chosen = [pending[index] for index in batch]
            replies = [list(wanted[key].values()) for key in chosen]
            scored = score_candidates(self.model, [prompt_of[key] for key in chosen], replies, self._prefixes)
            for key, scores in zip(chosen, scored, strict=True):
                known[key].update(zip(wanted[key], scores, strict=True))
                self._scores.put(key, known[key])
        return [[known[key][option] for option in options] for key, options in zip(keys, candidates, strict=True)]

    def _generate(self, prompts: Sequence[list[int]], max_tokens: int, temperature: float, seed: int) -> list[str]:
        if not prompts:
            return []
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        model = self.model
        replies = dict[int, str]()
        progress = Progress(f"asking {self.name}", len(prompts))
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.inference_mode():
            torch.manual_seed(seed)
            for batch in length_batches([len(prompt) for prompt in prompts], self.batch_tokens * WRITING_BATCHES):
                written = self._write(model, [prompts[index] for index in batch], max_new_tokens=max_tokens, **sampling)
                replies.update(zip(batch, self.tokenizer.batch_decode(written, skip_special_tokens=True), strict=True))
                progress.advance(len(batch))
        return [replies[index].strip() for index in range(len(prompts))]

    def _write(self, model: Any, prompts: Sequence[list[int]], **options: Any) -> Any:
        """The generated token ids, with shape [prompts, tokens]."""
        ids, mask = pad(prompts, self.device, left=not self.seq2seq)
        if self.seq2seq:
            return model.generate(input_ids=ids, attention_mask=mask, **options)
        if (known := self._prefixes.recall(prompts)) is not None:
            options["cache"] = known
        output = model.generate(input_ids=ids, attention_mask=mask, return_dict_in_generate=True, **options)
        written = output.sequences[:, ids.shape[1] :]
        self._prefixes.keep(prompts, output.cache, written.shape[1] - 1)
        return written
