"""A frozen Hugging Face model, causal or seq2seq, that completes conversations and scores candidate replies."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from mempi.agents.score_cache import ScoreCache
from mempi.errors import require
from mempi.llm.chat_format import ChatFormat
from mempi.llm.prefix_cache import PrefixCache
from mempi.llm.ranking import score_candidates
from mempi.llm.replies import THINKING_TOKENS, check_thinking_options, cut_thoughts
from mempi.models.checks import check_language_model
from mempi.models.freeing import drop_model
from mempi.models.fused_layers import fuse_layers
from mempi.models.gpus import gpu_bytes
from mempi.models.loading import is_seq2seq, load_config, load_model, load_tokenizer, pick_device, pick_dtype
from mempi.models.positions import position_limit
from mempi.models.token_bytes import activation_bytes_per_token, cache_bytes_per_token
from mempi.models.tokens import encode_text, length_batches, pad
from mempi.models.weight_files import weight_files
from mempi.types import Messages, Reply
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest

# Generation reads every weight for each token, so it pays to take larger batches than scoring does.
WRITING_BATCHES = 4
THINKING_BATCH = 8  # rows at most, since each one's KV cache may grow by thousands of tokens
CPU_BATCH_TOKENS = 1024  # more would be no faster
MOST_BATCH_TOKENS = 16_384
BATCH_SHARE = 0.1  # of a GPU's memory, for a batch that is being written


def default_batch_tokens(config: Any, number_bytes: int, card_bytes: int) -> int:
    """`batch_tokens` on a GPU with that much memory, for a model of that config: a power of two."""
    token_bytes = cache_bytes_per_token(config, number_bytes) + activation_bytes_per_token(config, number_bytes)
    fitting = int(BATCH_SHARE * card_bytes) // (WRITING_BATCHES * token_bytes)
    return min(max(int(2 ** fitting.bit_length()) // 2, CPU_BATCH_TOKENS), MOST_BATCH_TOKENS)


class LocalModel:
    """A `LanguageModel` that runs in this process, and can also score given replies.

    `cache` is the path of a file that keeps scores and greedy replies between runs. `prefix_cache_mib` bounds the KV
    cache of recent prompts. A reply that thinks may run `thinking_tokens` past a caller's `max_tokens`.
    """

    releasable = True  # whoever has done with it may close it; False on the one that an agent plays with
    incidental_options = ("cache", "prefix_cache_mib", "batch_tokens")

    def __init__(
        self,
        name: str,
        device: str = "auto",
        dtype: str = "auto",
        batch_tokens: int | None = None,
        cache: str | None = None,
        prefix_cache_mib: float = 0,
        thinking_tokens: int = THINKING_TOKENS,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_thinking_options(thinking_tokens, chat_template_kwargs)
        require(batch_tokens is None or batch_tokens > 0, f"batch_tokens must be above 0, not {batch_tokens}")
        self.name = name
        self._chosen_batch_tokens = batch_tokens
        self.device = pick_device(device)
        self.dtype = pick_dtype(dtype, self.device)
        self.seq2seq = is_seq2seq(name)
        check_language_model(name)
        self.tokenizer = load_tokenizer(name)
        self.thinking_tokens = thinking_tokens
        self.cut_thoughts = cut_thoughts(name, thinking_tokens)
        self._format = ChatFormat(name, self.tokenizer, self.seq2seq, chat_template_kwargs or {})
        self._identity = (name, self.dtype, *weight_files(name))  # in the keys of the cache
        self._scores = ScoreCache(cache)
        self._prefixes = PrefixCache(prefix_cache_mib)

    @cached_property
    def model(self) -> Any:
        """The frozen Hugging Face model, loaded on first use."""
        model = load_model(self.name, self.device, self.dtype).requires_grad_(False)
        fuse_layers(model)
        # Keep the model's stop tokens, and drop the sampling settings that it ships with.
        shipped = model.generation_config
        stops = self.tokenizer.eos_token_id if shipped.eos_token_id is None else shipped.eos_token_id
        stops = [stops] if isinstance(stops, int) else list(stops)
        if self.tokenizer.chat_template and self._format.end_of_turn not in stops:
            stops.append(self._format.end_of_turn)
        model.generation_config = GenerationConfig(
            eos_token_id=stops,
            pad_token_id=self.tokenizer.pad_token_id,
            decoder_start_token_id=shipped.decoder_start_token_id,
        )
        return model

    @cached_property
    def batch_tokens(self) -> int:
        """The prompt tokens that are scored at once: the number that was given, or else one that suits the device."""
        if self._chosen_batch_tokens:
            return self._chosen_batch_tokens
        card_bytes = gpu_bytes(self.device)
        if not card_bytes:
            return CPU_BATCH_TOKENS
        return default_batch_tokens(load_config(self.name), self.dtype.itemsize, card_bytes)

    def close(self) -> None:
        """Frees the model and its KV cache. The next use loads it again."""
        self._prefixes.clear()
        drop_model(self, "model")

    def encode(self, messages: Messages) -> list[int]:
        """A conversation's token ids: by the chat template, or without one as the messages' texts joined."""
        return self._format.encode(messages)

    def complete(
        self, conversations: Sequence[Messages], *, max_tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> list[Reply]:
        """A reply to each conversation. At temperature 0, replies are cached."""
        prompts = [self.encode(messages) for messages in conversations]
        if temperature:
            replies = self._think_through(prompts, max_tokens, temperature, seed)
        else:
            keys = [digest(*self._identity, max_tokens, self.thinking_tokens, prompt) for prompt in prompts]
            known = {key: reply for key in keys if (reply := self._scores.get_reply(key))}
            new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}
            for key, reply in zip(new, self._think_through(list(new.values()), max_tokens, 0.0, 0), strict=True):
                self._scores.put_reply(key, reply)
                known[key] = reply
            replies = [known[key] for key in keys]
        for reply in replies:
            if reply.cut_thinking:
                self.cut_thoughts.add()
        return [
            replace(reply, tokens=self.count(messages, (reply.thought or "") + reply.text))
            for messages, reply in zip(conversations, replies, strict=True)
        ]

    def count(self, messages: Messages, reply: str) -> int:
        """How many tokens the prompt and the reply have together."""
        return len(self.encode(messages)) + len(encode_text(self.tokenizer, reply))

    def score(self, conversations: Sequence[Messages], candidates: Sequence[Sequence[str]]) -> list[list[float]]:
        """The log-likelihood of each candidate as the whole reply."""
        prompts = [self._format.encode_for_answer(messages) for messages in conversations]
        end = self._format.end_of_turn
        # Scores that end with `eos_token` have a key without it, which caches on disk already use.
        ending = () if end == self.tokenizer.eos_token_id else (end,)
        keys = [digest(*self._identity, prompt, *ending) for prompt in prompts]
        known = {key: self._scores.get(key) for key in keys}
        wanted: dict[str, dict[str, list[int]]] = {}
        for key, options in zip(keys, candidates, strict=True):
            for option in options:
                if option not in known[key]:
                    wanted.setdefault(key, {})[option] = [*encode_text(self.tokenizer, option), end]

        prompt_of = dict(zip(keys, prompts, strict=True))
        pending = list(wanted)
        for batch in length_batches([len(prompt_of[key]) for key in pending], self.batch_tokens):
            chosen = [pending[index] for index in batch]
            replies = [list(wanted[key].values()) for key in chosen]
            for key, options_ids in zip(chosen, replies, strict=True):
                self._reply_room(prompt_of[key], needed=max(map(len, options_ids)))
            chosen_prompts = [prompt_of[key] for key in chosen]
            cache_tokens = WRITING_BATCHES * self.batch_tokens
            scored = score_candidates(self.model, chosen_prompts, replies, self._prefixes, cache_tokens)
            for key, scores in zip(chosen, scored, strict=True):
                known[key].update(zip(wanted[key], scores, strict=True))
                self._scores.put(key, known[key])
        return [[known[key][option] for option in options] for key, options in zip(keys, candidates, strict=True)]

    def _think_through(
        self, prompts: Sequence[list[int]], max_tokens: int, temperature: float, seed: int
    ) -> list[Reply]:
        """Writes the replies, and writes again with room those that began to think and were cut off."""
        if self._format.opening:
            return self._generate(prompts, max_tokens, self.thinking_tokens, temperature, seed)
        replies = self._generate(prompts, max_tokens, 0, temperature, seed)
        cut = [row for row, reply in enumerate(replies) if reply.cut and reply.thought is not None]
        if self.thinking_tokens:
            longer = self._generate([prompts[row] for row in cut], max_tokens, self.thinking_tokens, temperature, seed)
            for row, reply in zip(cut, longer, strict=True):
                replies[row] = reply
        return replies

    def _generate(
        self, prompts: Sequence[list[int]], max_tokens: int, room: int, temperature: float, seed: int
    ) -> list[Reply]:
        if not prompts:
            return []
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        model = self.model
        window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        budget = self.batch_tokens * WRITING_BATCHES
        lengths = [max(len(prompt), budget // THINKING_BATCH if room else 0) for prompt in prompts]
        replies = dict[int, Reply]()
        progress = Progress(f"asking {self.name}", len(prompts))
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.inference_mode():
            torch.manual_seed(seed)
            for batch in length_batches(lengths, budget):
                chosen = [prompts[index] for index in batch]
                limit = max(max_tokens, min(max_tokens + room, window - max(map(len, chosen))))
                limit = min(limit, *map(self._reply_room, chosen))
                written = self._write(model, chosen, max_new_tokens=limit, **sampling)
                for index, row in zip(batch, written.tolist(), strict=True):
                    replies[index] = self._format.decode(row, model.generation_config.eos_token_id)
                progress.advance(len(batch))
        return [replies[index] for index in range(len(prompts))]

    @cached_property
    def _position_limit(self) -> int:
        return position_limit(self.model)

    def _reply_room(self, prompt: Sequence[int], needed: int = 1) -> int:
        """How long a reply can be, given that its last token is never read. Refuses if that is under `needed`."""
        room = self._position_limit - len(prompt) + 1
        require(
            room >= needed,
            f"{self.name} reads at most {self._position_limit:,} tokens, and a prompt of {len(prompt):,} leaves no "
            "room for the reply. For an agent, lower agent.max_prompt_tokens; for a memory, choose a model with "
            "llm=local or llm=openai",
        )
        return room

    def _write(self, model: Any, prompts: Sequence[list[int]], **options: Any) -> Any:
        """The generated token ids, with shape [prompts, tokens]."""
        ids, mask = pad(prompts, self.device, left=not self.seq2seq)
        if self.seq2seq:
            return model.generate(input_ids=ids, attention_mask=mask, **options)[:, 1:]  # past the start token
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None  # Qwen-VL would apply the last batch's to a cache of other rows
        else:
            self._prefixes.catch_up(model, prompts)
        if (known := self._prefixes.recall(prompts)) is not None:
            options["cache"] = known
        output = model.generate(input_ids=ids, attention_mask=mask, return_dict_in_generate=True, **options)
        written = output.sequences[:, ids.shape[1] :]
        self._prefixes.keep(prompts, output.cache, written.shape[1] - 1)
        return written
