"""A tokenizer as llama.cpp reads it from a GGUF file."""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from mempi.errors import MempiError

# llama.cpp has its rules for splitting text built in, by name. This text is split differently by each.
PROBE = "I'M 12345 (ok).\n\n"
SPLITS = {
    "gpt-2": ["I", "'", "M", " 12345", " (", "ok", ").", "\n\n"],
    "smollm": ["I", "'", "M", " ", "1", "2", "3", "4", "5", " (", "ok", ").", "\n\n"],
    "qwen2": ["I", "'M", " ", "1", "2", "3", "4", "5", " (", "ok", ").\n\n"],
    "llama-bpe": ["I", "'M", " ", "123", "45", " (", "ok", ").\n\n"],
}
IDLE_MERGE = "\ue000 \ue000"  # llama.cpp wants at least one merge, and no text reaches this one


def splitting_rule(tokenizer: Any) -> str:
    """llama.cpp's name for how the tokenizer splits text. Raises a MempiError if it is none of those known here."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and backend.pre_tokenizer and backend.decoder and type(backend.model).__name__ == "BPE":
        pieces = [backend.decoder.decode([piece]) for piece, _ in backend.pre_tokenizer.pre_tokenize_str(PROBE)]
        for name, expected in SPLITS.items():
            if pieces == expected:
                return name
    raise MempiError(
        "format=gguf needs a byte-level tokenizer like that of Llama 3, Qwen, SmolLM or GPT-2, and this guide has "
        "another kind, such as Llama 2's SentencePiece; use format=transformers"
    )


def add_vocabulary(writer: GGUFWriter, tokenizer: Any, rows: int, end_tokens: list[int]) -> None:
    """Writes a token for each of the embedding's `rows`. Any of `end_tokens` ends a reply."""
    tokens = [f"[PAD{row}]" for row in range(rows)]
    kinds = [TokenType.UNUSED] * rows
    for token, row in tokenizer.get_vocab().items():
        tokens[row] = token
        kinds[row] = TokenType.NORMAL
    for row, added in tokenizer.added_tokens_decoder.items():
        kinds[row] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting_rule(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges] or [IDLE_MERGE])
    writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(False)  # the chat template spells it out
    writer.add_eos_token_id(end_tokens[0])
    writer.add_eot_token_id(end_tokens[-1])
    writer.add_array("tokenizer.ggml.eos_token_ids", end_tokens)  # Ollama's own engine reads this, and not the above
    writer.add_chat_template(tokenizer.chat_template)
