"""Turns a checkpoint into a guide folder, and proves that the folder is the same guide."""

import logging
from pathlib import Path

import torch
from huggingface_hub import HfApi
from peft import PeftModel

from mempi.errors import MempiError, require
from mempi.guide.guide import Guide
from mempi.guide.storage import CARD, SETTINGS, WEIGHTS, check_finite, check_replaceable, guide_files
from mempi.models.loading import DTYPES
from mempi.utils.files import clear_drafts
from mempi.utils.own_files import RECORD
from mempi_configs.schema import ExportConfig
from mempi_train.model_card import write_card
from mempi_train.rl.checkpoints import guide_in

log = logging.getLogger(__name__)

PROBES = [
    ("Bring the kettle to Omar.", "You are in the hall."),
    ("Count the lines in app.log.", ""),
    ("Buy it.", "[7] Cart"),
]
HINT = "Look in the attic first."
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.1}  # of the speak probability, and of a hint's mean log-probability


def export(config: ExportConfig) -> None:
    source = guide_in(Path(config.checkpoint))
    target = Path(config.output_dir)
    apart = not (source.resolve().is_relative_to(target.resolve()) or target.resolve().is_relative_to(source.resolve()))
    require(apart, "output_dir and checkpoint must not lie within each other")
    clear_drafts(target.parent, target.name)
    check_replaceable(target)
    guide_files(target).refuse_clashes([CARD])
    check_finite(source)
    log.info("loading %s", source)
    guide = Guide.from_pretrained(source, config.device, "float32")
    expected = _behaviour(guide)
    with guide_files(target).replacing(SETTINGS) as draft:
        whole = config.merge or not isinstance(guide.backbone, PeftModel)
        if whole and isinstance(guide.backbone, PeftModel):
            guide.backbone = guide.backbone.merge_and_unload()
        if whole:
            guide.backbone.to(DTYPES[config.dtype])
        guide.save_pretrained(draft)
        del guide
        log.info("checking the export")
        gap = (_behaviour(Guide.from_pretrained(draft, config.device, "float32")) - expected).abs().max().item()
        require(
            gap <= TOLERANCE[config.dtype if whole else "float32"],
            f"the export differs from the checkpoint by {gap:.2g}, so nothing was written"
            + "; try dtype=float32" * (config.dtype != "float32"),
        )
        write_card(draft, source)
    print(f"guide: {target} (reloaded; it differs from the checkpoint by at most {gap:.1g})")
    if config.push_to:
        _push(target, config.push_to, config.private)


@torch.no_grad()
def _behaviour(guide: Guide) -> torch.Tensor:
    hint = guide.prompt.encode_hint(guide.tokenizer, HINT)
    scores = guide.score([(guide.encode("", f"{task} {seen}"), hint) for task, seen in PROBES])
    figures = guide.head(scores.features).sigmoid(), scores.log_probs.view(len(PROBES), -1).mean(1)
    return torch.cat([*(each.cpu() for each in figures), torch.tensor([guide.threshold])])


def _push(folder: Path, repository: str, private: bool) -> None:
    try:
        hub = HfApi()
        made = hub.create_repo(repository, private=private, exist_ok=True)
        require(
            not private or hub.repo_info(made.repo_id).private,
            "the repository already exists and is public. Give private=false to publish the guide, or another push_to",
        )
        # An upload keeps other files, and transformers would load an earlier guide's adapter over merged weights.
        stale = list(WEIGHTS) if hub.file_exists(made.repo_id, SETTINGS) else None
        require(
            stale or not any(hub.file_exists(made.repo_id, name) for name in ("config.json", "adapter_config.json")),
            "the repository holds a model that is not a guide; choose another push_to",
        )
        hub.upload_folder(
            repo_id=made.repo_id,
            folder_path=folder,
            commit_message="Upload a Mem-π guide",
            allow_patterns=[RECORD, *guide_files(folder).names()],  # the user's other files there stay private
            delete_patterns=stale,
        )
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__  # the Hub's reason comes after the first line
        raise MempiError(f"{folder} is written, but the push to {repository} failed: {cause}") from error
    print(f"pushed: {made}")
