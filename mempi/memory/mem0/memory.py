"""Mem0: the `mem0ai` library, on a vector store in memory, with mempi's own models behind it."""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mempi.bank.hinters.reflecting import trace
from mempi.bank.secrets import episode_without_secrets
from mempi.errors import MempiError, require, require_extra
from mempi.llm.endpoint import Endpoint
from mempi.memory.base import NO_EXTRACTION, Tally
from mempi.memory.baseline_base import STATE, Baseline
from mempi.memory.llm_hints import ask, needed
from mempi.memory.mem0.prompt import extraction_prompt
from mempi.memory.search import EMBEDDING_MODEL, Embedder, embedder
from mempi.memory.store import joined, key_of, query_of, quoted
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Episode, Guidance, LanguageModel, Messages
from mempi.utils.files import read_json
from mempi.utils.progress import Progress

OWNER = "mempi"
EVERYTHING = 10**9


class Mem0(Baseline):
    """Stores experience in Mem0, and gives the `k` best search results above `min_score` as the hint.

    With `infer`, Mem0's model extracts facts from each experience; without, experiences are stored as they are.

    Its extraction prompt has some 8,000 tokens, so by default only an endpoint's model is asked. With
    `short_prompt`, one of some 200 tokens takes its place, and any model is asked.
    """

    def __init__(
        self,
        llm: LanguageModel | None,
        infer: bool | None = None,
        k: int | Sequence[int] = 3,
        min_score: float | Sequence[float] = 0.1,
        max_tokens: int = 512,
        embedding_model: str = EMBEDDING_MODEL,
        short_prompt: bool = False,
    ) -> None:
        require_extra("mem0", "mem0")
        can_extract = short_prompt or isinstance(llm, Endpoint)
        super().__init__(k=k, min_score=min_score, infer=can_extract if infer is None else infer)
        self.limit("k", lambda value: value > 0, "above 0")
        self.limit("min_score", lambda value: 0 <= value <= 1, "from 0 to 1")
        require(max_tokens > 0, "max_tokens must be above 0")
        self._llm = llm
        self._short_prompt = short_prompt
        self._extractor = _Extractor(needed(llm), max_tokens, self.tally) if self.chosen["infer"] else None
        self._embed = embedder(embedding_model)

    @property
    def caveat(self) -> str | None:  # type: ignore[override]
        """Says so in the results if fact extraction was off."""
        return None if self.chosen["infer"] else NO_EXTRACTION

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        progress = Progress("adding hints to Mem0", len(bank))
        for entry in bank:
            self._remember(key_of(entry.task, entry.observation), entry.hint, [entry.hint])
            progress.advance()
        self.search(play)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance(self._recall(query_of(context))) for context in contexts]

    def observe(self, episode: Episode) -> None:
        """With `infer`, extracts facts from any episode but a fault; without, stores the hints of a success."""
        if not episode.fault:
            episode = episode_without_secrets(episode)
            told = trace(episode, range(1, len(episode.steps) + 1))
            self._remember(key_of(episode.task.goal, episode.observation), told, [e.hint for e in quoted([episode])])

    def load(self, folder: Path) -> None:
        """A stored fit was made with extraction or without, whatever model is at hand now."""
        super().load(folder)
        self.chosen["infer"] = bool(read_json(Path(folder, STATE))["chosen"].get("infer"))

    def write_state(self, folder: Path) -> Any:
        # As text, since Qdrant's own files hold pickles.
        found = self._library.get_all(filters={"user_id": OWNER}, top_k=EVERYTHING)["results"]
        return [[each["memory"], _hint(each)] for each in sorted(found, key=lambda each: each["created_at"])]

    def read_state(self, folder: Path, state: Any) -> None:
        vars(self).pop("_library", None)
        for text, hint in state:
            self._keep(str(text), str(hint))

    def _remember(self, task: str, experience: str, hints: Sequence[str]) -> None:
        if self._extractor:
            chat = [{"role": "user", "content": task}, {"role": "assistant", "content": experience}]
            self._extractor.prompt = extraction_prompt(task, experience) if self._short_prompt else None
            try:
                self._library.add(chat, user_id=OWNER)
            except Exception as error:
                raise error.__cause__ if isinstance(error.__cause__, MempiError) else error from None
        for hint in hints if not self._extractor or self._extractor.failed else ():
            self._keep(f"{task}\n{hint}", hint)

    def _keep(self, text: str, hint: str) -> None:
        self._library.add(text, user_id=OWNER, infer=False, metadata={"hint": hint})

    def _recall(self, query: str) -> str | None:
        if not query.strip():
            return None
        limits = {"top_k": self.chosen["k"], "threshold": self.chosen["min_score"]}
        return joined(map(_hint, self._library.search(query, filters={"user_id": OWNER}, **limits)["results"]))

    @cached_property
    def _library(self) -> Any:
        self._home = tempfile.TemporaryDirectory()
        os.environ["MEM0_TELEMETRY"] = "False"  # both are read as mem0 is imported
        os.environ.setdefault("MEM0_DIR", self._home.name)
        logging.getLogger("mem0").setLevel(logging.CRITICAL)
        from mem0 import Memory
        from mem0.memory import telemetry
        from mem0.utils import spacy_models

        require(not telemetry.MEM0_TELEMETRY, "mem0 was imported with its telemetry on; set MEM0_TELEMETRY=False")
        if not find_spec("en_core_web_sm"):  # or mem0 would pip-install it unasked
            spacy_models._load_failed_full = spacy_models._load_failed_lemma = True
        unused = {"provider": "openai", "config": {"api_key": "unused"}}  # it must have some; both are replaced
        store = {"path": ":memory:", "embedding_model_dims": self._embed(["width"]).shape[1]}
        library = Memory.from_config(
            {
                "llm": unused,
                "embedder": unused,
                "vector_store": {"provider": "qdrant", "config": store},
                "history_db_path": ":memory:",
            }
        )
        library.llm = self._extractor
        library.embedding_model = _Embeddings(self._embed)
        return library


class _Extractor:
    def __init__(self, llm: LanguageModel, max_tokens: int, tally: Tally) -> None:
        self._llm = llm
        self._max_tokens = max_tokens
        self._tally = tally
        self.prompt: Messages | None = None  # asked in place of what Mem0 sends
        self.failed = False

    def generate_response(self, messages: Messages, **_: Any) -> str:
        (reply,) = ask(self._llm, [self.prompt or messages], self._max_tokens)
        try:
            facts = json.loads(reply.text[reply.text.index("{") : reply.text.rindex("}") + 1], strict=False)["memory"]
            self.failed = not (isinstance(facts, list) and all(isinstance(fact["text"], str) for fact in facts))
        except (KeyError, RecursionError, TypeError, ValueError):
            self.failed = True
        self._tally.add_reply(reply, not self.failed)
        return "" if self.failed else json.dumps({"memory": facts})


class _Embeddings:
    def __init__(self, embed: Embedder) -> None:
        self._embed = embed

    def embed(self, text: str, memory_action: str | None = None) -> list[float]:
        return self.embed_batch([text])[0]

    def embed_batch(self, texts: Sequence[str], memory_action: str | None = None) -> list[list[float]]:
        return list(self._embed(texts).tolist())


def _hint(found: Any) -> str:
    return str((found.get("metadata") or {}).get("hint") or found["memory"])
