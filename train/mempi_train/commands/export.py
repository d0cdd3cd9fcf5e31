"""What `mempi-export` does: it writes a guide folder or a standalone model, and checks it against the checkpoint."""

import logging
from dataclasses import asdict
from pathlib import Path

import torch
from huggingface_hub import HfApi
from peft import PeftModel

from mempi.errors import MempiError, require
from mempi.guide.guide import Guide
from mempi.guide.storage import (
    CARD,
    GUIDE_FILES,
    SETTINGS,
    WEIGHTS,
    Settings,
    check_finite,
    check_replaceable,
    guide_files,
    read_settings,
)
from mempi.models.loading import DTYPES
from mempi.utils.files import clear_drafts, write_json
from mempi.utils.own_files import RECORD, files_under, listed_in
from mempi_configs.schema import ExportConfig
from mempi_train.guide_source import check_threshold, run_of, task_pattern_of
from mempi_train.model_card import write_card, write_standalone_card
from mempi_train.rl.checkpoints import guide_in
from mempi_train.standalone.folding import always_speaks
from mempi_train.standalone.tasks import ExportTasks, find_tasks
from mempi_train.standalone.writing import form_of, write_standalone

log = logging.getLogger(__name__)

FORMAT = 1
STANDALONE = "export.json"  # marks a standalone export, and records its check
STANDALONE_FILES = ("guide.gguf", "Modelfile")  # beside those that a guide may have
PROBES = [
    ("Bring the kettle to Omar.", "You are in the hall."),
    ("Count the lines in app.log.", ""),
    ("Buy it.", "[7] Cart"),
]
HINT = "Look in the attic first."
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.1}  # of the speak probability, and of a hint's mean log-probability


def export(config: ExportConfig) -> None:
    """Nothing takes the place of `output_dir` until it has passed its check."""
    source = guide_in(Path(config.checkpoint))
    target = Path(config.output_dir)
    apart = not (source.resolve().is_relative_to(target.resolve()) or target.resolve().is_relative_to(source.resolve()))
    require(apart, "output_dir and checkpoint must not lie within each other")
    clear_drafts(target.parent, target.name)
    if config.format == "guide":
        _export_guide(config, source, target)
    else:
        _export_standalone(config, source, target)
    if config.push_to:
        _push(target, config.push_to, config.private, SETTINGS if config.format == "guide" else STANDALONE)


def _load(config: ExportConfig, source: Path) -> Guide:
    check_finite(source)
    log.info("loading %s", source)
    guide = Guide.from_pretrained(source, config.device, "float32")
    check_threshold(guide, config.threshold)
    if config.threshold is not None:
        guide.threshold = config.threshold
    guide.task_pattern = task_pattern_of(source)
    return guide


def _export_guide(config: ExportConfig, source: Path, target: Path) -> None:
    check_replaceable(target)
    guide_files(target).refuse_clashes([CARD])
    guide = _load(config, source)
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


def _export_standalone(config: ExportConfig, source: Path, target: Path) -> None:
    _check_vacant_or_standalone(target)
    require(
        not read_settings(source).prompt.screenshot,
        f"format={config.format} takes a text guide, and this one reads screenshots; export it with merge=true",
    )
    form = form_of(config)
    tasks = find_tasks(run_of(source), Path(config.bank) if config.bank else None)
    guide = _load(config, source)
    decides = not always_speaks(guide.head, guide.threshold)
    if not (tasks.checked or decides):
        tasks = ExportTasks([], PROBES, "built-in tasks")
    with guide_files(target).replacing(STANDALONE) as draft:
        agreement = write_standalone(guide, form, tasks, draft)
        remedies = [*form.remedies, *(["more tasks in bank=<a file of hints>"] if decides else [])]
        require(
            agreement.share >= config.min_agreement,
            f"the export is too unlike the guide, so nothing was written: {agreement}. "
            f"That makes {agreement.share:.3f}, which is under min_agreement={config.min_agreement:g}; "
            f"try {', or '.join([*remedies, 'a lower min_agreement'])}",
        )
        record = {"export_format": config.format, "precision": form.precision, "threshold": guide.threshold}
        write_json(draft / STANDALONE, {"format": FORMAT, **record, "agreement": asdict(agreement)})
        decision = (
            f"The guide's decision head is folded into this model, at the threshold {guide.threshold:g}."
            if decides
            else "This model always speaks, as the guide's decision head is untrained or its threshold is 0."
        )
        check = f"It was checked in PyTorch, with its {form.precision} weights, on {tasks.origin}: {agreement}."
        settings = Settings(None, guide.prompt, guide.threshold, guide.task_pattern)
        write_standalone_card(draft, source, settings, config.format, f"{decision} {check}")
    print(f"{config.format}: {target} ({agreement})")


def _check_vacant_or_standalone(target: Path) -> None:
    """A guide is never replaced by a standalone export, which could not be turned back into it."""
    is_vacant = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(
        is_vacant or STANDALONE in (listed_in(target) or ()),
        f"{target} exists and is not an earlier export of format gguf or transformers; choose another folder",
    )
    guide_files(target).refuse_clashes([CARD, *files_under(target, (*GUIDE_FILES, *STANDALONE_FILES))])


@torch.no_grad()
def _behaviour(guide: Guide) -> torch.Tensor:
    hint = guide.prompt.encode_hint(guide.tokenizer, HINT)
    scores = guide.score([(guide.encode("", f"{task} {seen}"), hint) for task, seen in PROBES])
    figures = guide.head(scores.features).sigmoid(), scores.log_probs.view(len(PROBES), -1).mean(1)
    return torch.cat([*(each.cpu() for each in figures), torch.tensor([guide.threshold])])


def _push(folder: Path, repository: str, private: bool, marker: str = SETTINGS) -> None:
    try:
        hub = HfApi()
        made = hub.create_repo(repository, private=private, exist_ok=True)
        require(
            not private or hub.repo_info(made.repo_id).private,
            "the repository already exists and is public. Give private=false to publish the guide, or another push_to",
        )
        # An upload keeps other files, and transformers would load an earlier guide's adapter over merged weights.
        stale = [*WEIGHTS, *STANDALONE_FILES] if hub.file_exists(made.repo_id, marker) else None
        signs_of_a_model = ("config.json", "adapter_config.json", *STANDALONE_FILES)
        require(
            stale or not any(hub.file_exists(made.repo_id, name) for name in signs_of_a_model),
            "the repository holds a model that is not a guide of this format; choose another push_to",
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
