"""The guide folder: `guide.json`, the decision head, the tokenizer, and an adapter or a whole model. No pickle."""

import shutil
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mempi.errors import MempiError, require
from mempi.guide.backbone import load_whole
from mempi.guide.head import LinearHead
from mempi.guide.prompt import PromptFormat
from mempi.models.loading import load_model, loading
from mempi.utils.files import checksum, read_json, write_json
from mempi.utils.own_files import OwnFiles, files_under, listed_in
from mempi.utils.seeding import digest

FORMAT = 1
SETTINGS = "guide.json"
HEAD = "decision_head.safetensors"
ADAPTER = "adapter_model.safetensors"
WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CARD = "README.md"
CARD_TITLE = "# A Mem-π guide"
WEIGHTS = ("adapter_config.json", ADAPTER, "config.json", "model*.safetensors*")
# Patterns for all that transformers and PEFT would load from the folder.
GUIDE_FILES = (
    *(SETTINGS, HEAD, *WEIGHTS, "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.j*", "additional_chat_templates"),
)


@dataclass(frozen=True)
class Settings:
    """What `guide.json` holds, beside its format number."""

    base_model: str | None  # None: the folder holds the whole model
    prompt: PromptFormat
    threshold: float
    task_pattern: str | None = None  # that found the task and the observation in the logs that it was trained on


def guide_files(folder: Path) -> OwnFiles:
    """mempi's files in a guide's folder, where the user may also keep a repository or a Dockerfile."""
    return OwnFiles(folder, _of_earlier_release)


def _of_earlier_release(folder: Path) -> list[str]:
    if not (folder / SETTINGS).is_file():
        return []
    has_our_card = (folder / CARD).is_file() and CARD_TITLE.encode() in (folder / CARD).read_bytes()
    return [*files_under(folder, GUIDE_FILES), *([CARD] if has_our_card else [])]


def check_replaceable(folder: Path) -> None:
    """Refuses anything but a guide, an empty folder or nothing, and a guide beside a model of the user's."""
    is_vacant = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    is_guide = (folder / SETTINGS).is_file() or SETTINGS in (listed_in(folder) or ())
    require(is_vacant or is_guide, f"{folder} exists and is not a guide; choose another folder")
    require(not (folder / "trainer.json").exists(), f"{folder} is a checkpoint; choose another folder")
    guide_files(folder).refuse_clashes(files_under(folder, GUIDE_FILES))


def write(
    folder: Path,
    backbone: Any,
    tokenizer: Any,
    head: LinearHead,
    prompt: PromptFormat,
    threshold: float,
    task_pattern: str | None,
) -> None:
    """Saves a guide's parts atomically. Under LoRA it saves the adapter and the base model's name, not its weights."""
    check_replaceable(folder)
    tensors = chain(backbone.named_parameters(), head.state_dict(prefix="decision_head.").items())
    broken = next((name for name, tensor in tensors if not tensor.isfinite().all()), None)
    require(broken is None, f"the guide is not saved, as {broken} is not finite; lower the learning rate")
    with guide_files(folder).replacing(SETTINGS) as draft:
        base_model = None
        if isinstance(backbone, PeftModel):
            base_model = backbone.active_peft_config.base_model_name_or_path
            # Left to guess whether the vocabulary changed, PEFT asks the Hub at every save.
            backbone.save_pretrained(draft, save_embedding_layers=False)
            (draft / CARD).unlink(missing_ok=True)  # PEFT's blank model card
        else:
            save_whole(backbone, draft)
        tokenizer.save_pretrained(draft)
        save_file(head.state_dict(), draft / HEAD)
        write_settings(draft, Settings(base_model, prompt, threshold, task_pattern))
        _let_others_read(draft, like=SETTINGS)


def save_whole(model: Any, folder: Path) -> None:
    """Saves a model with an index of its weights. Without one, vLLM takes every safetensors file there for weights."""
    model.save_pretrained(folder)
    if not (folder / INDEX).exists():
        with safe_open(folder / WHOLE, "pt") as saved:
            weight_map = dict.fromkeys(saved.keys(), WHOLE)
        write_json(folder / INDEX, {"metadata": {}, "weight_map": weight_map})
    _let_others_read(folder, like=INDEX)


def _let_others_read(folder: Path, like: str) -> None:
    """safetensors lets only the owner read its files. They get the mode of the file `like`."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / like, weights)


def write_settings(folder: Path, settings: Settings) -> None:
    """Writes `guide.json`. An absent task pattern is left out, so that it is no part of a fingerprint."""
    record = asdict(settings)
    if settings.task_pattern is None:
        del record["task_pattern"]
    write_json(folder / SETTINGS, {"format": FORMAT, **record})


def copy_guide(source: Path, target: Path) -> None:
    """Copies the guide alone: without its card, a trainer's state, or anything else that its folder holds."""
    names = {*files_under(source, GUIDE_FILES), *guide_files(source).names()} - {CARD}
    with guide_files(target).replacing(SETTINGS) as draft:
        for name in names:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, draft / name)


def read_settings(folder: Path) -> Settings:
    """The folder's `guide.json`, checked. Raises a MempiError if the folder is not a guide."""
    require((folder / SETTINGS).is_file(), f"{folder} is not a guide folder: it has no {SETTINGS}")
    record = read_json(folder / SETTINGS, FORMAT)
    try:
        prompt = PromptFormat(**record["prompt"])
        return Settings(record["base_model"], prompt, float(record["threshold"]), record.get("task_pattern"))
    except (KeyError, TypeError, ValueError) as error:
        raise MempiError(f"{folder / SETTINGS} has a missing or wrong field: {error}") from error


def fingerprint(folder: Path) -> str:
    """A hash of the guide's settings and weights. A checkpoint's trainer state does not count."""
    read_settings(folder)
    return digest(
        [
            checksum(path)
            for path in [folder / SETTINGS, *sorted(folder.glob("*.safetensors"))]
            if path.stem != "trainer"
        ]
    )


def read_backbone(folder: Path, settings: Settings, device: torch.device, precision: torch.dtype) -> Any:
    """The saved model, ready for more training: whole, or as its base model under the saved adapter."""
    if settings.base_model is None:
        return load_whole(str(folder), device, settings.prompt.screenshot)
    # Without this file, PEFT would fall back to a pickle or to the Hub.
    require((folder / ADAPTER).is_file(), f"{folder} has no {ADAPTER}")
    base = load_model(settings.base_model, device, precision, settings.prompt.screenshot)
    with loading(str(folder)):
        return PeftModel.from_pretrained(base, folder, is_trainable=True, torch_device=str(device))


def read_head(folder: Path, head: LinearHead) -> None:
    """Loads the saved decision head into `head`, in place."""
    with loading(str(folder / HEAD)):
        head.load_state_dict(load_file(folder / HEAD))


def check_finite(folder: Path) -> None:
    """Refuses a saved guide that has a weight that is NaN or infinite."""
    for path in sorted(folder.glob("*.safetensors")):
        with loading(str(path)), safe_open(path, "pt") as saved:
            names = saved.keys() if path.stem != "trainer" else ()
            broken = next((name for name in names if not saved.get_tensor(name).isfinite().all()), None)
        require(broken is None, f"{path} is unusable, as {broken} is not finite; train that guide again")
