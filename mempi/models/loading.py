"""Loading Hugging Face models, on the best device at hand."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
)

from mempi.errors import MempiError, first_line, require
from mempi.models import TINY
from mempi.models.attention import avoid_cudnn_attention
from mempi.models.gpus import gpu_fault
from mempi.models.language_part import drop_vision_tower, is_vision_language
from mempi.models.tiny import tiny_model, tiny_tokenizer
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# While transformers loads a model it patches classes for the whole process, which spoils a load in another thread.
_ONE_LOAD_AT_A_TIME = threading.RLock()


def pick_device(name: str = "auto") -> torch.device:
    """The named device, if it is available. `auto` is the first of CUDA, MPS and the CPU that is.

    Where it passes over GPUs that torch cannot use, it warns. The commands stop before that.
    """
    if name == "cpu":
        return torch.device(name)
    named = re.fullmatch(r"(cuda|mps|cpu)(?::(0|[1-9][0-9]*))?", name)
    index = int(named[2] or 0) if named else 0
    fault = gpu_fault([index])
    has_gpu = not fault and torch.cuda.is_available() and index < torch.cuda.device_count()
    available = {"cuda": has_gpu, "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, present in available.items() if present]
    if name == "auto":
        name = usable[0]
        if fault:
            _warn_once(f"not using a GPU: {fault}")
    else:
        require(not (fault and name.startswith("cuda")), f"device {name!r} is not available: {fault}")
        require(named and named[1] in usable, f"device {name!r} is not available; use auto, {', '.join(usable)}")
    return torch.device(name, torch.cuda.current_device()) if name == "cuda" else torch.device(name)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The named dtype. `auto` is bfloat16 on a CUDA GPU that has it natively, and float32 elsewhere."""
    if name == "auto":
        # Most CPUs emulate bfloat16, several times slower than float32.
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    require(name in DTYPES, f"dtype must be auto, {' or '.join(DTYPES)}, not {name!r}")
    return DTYPES[name]


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    """For the log, as in `cuda:0 (NVIDIA H100, 79 GiB) in bfloat16`."""
    card = ""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        card = f" ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"
    return f"{device}{card} in {str(dtype).removeprefix('torch.')}"


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Runs the block in one thread at a time, and turns any error in it into a MempiError that names the model.

    Hub, file and format libraries each raise their own errors for a model that is not there or not whole.
    """
    try:
        with _ONE_LOAD_AT_A_TIME:
            yield
    except MempiError:
        raise
    except Exception as error:
        raise MempiError(
            f"cannot load the model {name!r} ({first_line(error)}); give the id of a Hugging Face model that this "
            "machine can reach or has downloaded, or a folder with safetensors weights"
        ) from error


def stable_name(name: str) -> str:
    """A model's Hub id as it is, or its folder as an absolute path.

    An adapter names its base model, and must find it again from any working folder.
    """
    return str(Path(name).resolve()) if name != TINY and Path(name).is_dir() else name


def is_seq2seq(name: str) -> bool:
    """Whether the model is an encoder-decoder.

    Reads the config alone, so it also serves to find a wrong name before any work is done.
    """
    return name != TINY and bool(load_config(name).is_encoder_decoder)


def load_config(name: str) -> Any:
    """The model's config, without its weights."""
    with loading(name):
        return tiny_model().config if name == TINY else AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    """The model's tokenizer. It must have an end token, which also pads if nothing else does."""
    with loading(name):
        tokenizer = tiny_tokenizer() if name == TINY else AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    require(tokenizer.eos_token is not None, f"the tokenizer of {name!r} has no end-of-text token")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_processor(name: str) -> Any:
    """A vision-language model's processor: its tokenizer and image preprocessing."""
    require(name != TINY, "the tiny model cannot see screenshots")
    with loading(name):
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)


@timed("loading models")
def load_model(name: str, device: torch.device, dtype: torch.dtype, vision: bool = False) -> Any:
    """The model with its language-modelling head, in evaluation mode. It loads no pickle and runs no remote code.

    Without `vision`, a vision-language model is loaded as its language part alone.
    """
    avoid_cudnn_attention()
    with loading(name):
        if name == TINY:
            return tiny_model().to(device, dtype).eval()
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        text_loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        language_part = not (vision or config.is_encoder_decoder) and is_vision_language(config)
        loader = AutoModelForImageTextToText if vision or language_part else text_loader
        model = loader.from_pretrained(name, dtype=dtype, use_safetensors=True, trust_remote_code=False)
        if language_part:
            drop_vision_tower(model)
    return model.to(device).eval()
