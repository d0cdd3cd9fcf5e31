"""A guide's model card, with what its run measured for exactly these weights."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from mempi.guide.storage import CARD, CARD_TITLE, Settings, fingerprint, guide_files, read_settings
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi.runtime.run_folder import RESULTS
from mempi.utils.files import read_json, write_text
from mempi_eval import tables
from mempi_eval.results import FORMAT
from mempi_eval.verdict import verdict_of, verdict_without_comparison
from mempi_train.card_usage import standalone_usage, two_headed_usage
from mempi_train.rl.checkpoints import STATE, read_progress

log = logging.getLogger(__name__)

INTRODUCTION = (
    "It reads an agent's task and observation, and either abstains or writes a short hint for the agent's prompt."
)
RESULTS_HEADING = "## Results"
NO_RESULTS = "None were recorded for these weights.\n"


def write_card(target: Path, source: Path) -> None:
    """Writes the card of the guide in `target`, unless the user has written or edited the one that is there.

    `source` is the guide or the checkpoint that `target` was made from, where it lies in its run's folder.
    """
    settings = read_settings(target)
    usage = two_headed_usage(target, settings)
    _write(target, source, settings, ["## Use", usage], preface="")


def write_standalone_card(target: Path, source: Path, settings: Settings, export_format: str, agreement: str) -> None:
    """Writes the card of a model that abstains by itself. `agreement` says how closely it follows the guide."""
    sections = ["## Use", standalone_usage(export_format, settings), "## Agreement with the guide", agreement]
    _write(target, source, settings, sections, preface="These are the two-headed guide's. ")


def _write(target: Path, source: Path, settings: Settings, sections: Sequence[str], preface: str) -> None:
    own_files = guide_files(target)
    if own_files.others_among([CARD]):
        log.info("%s is yours, and stays as it is", target / CARD)
        return
    original = read_settings(source)
    if settings.threshold != original.threshold:
        preface += f"They are for a threshold of {original.threshold:g}, and this export has {settings.threshold:g}."
    measured = _measured(source) or _in_its_card(source)
    results = [preface, measured] if measured and measured != NO_RESULTS else [NO_RESULTS]
    parts = [_header(original.base_model), CARD_TITLE, INTRODUCTION, *sections, RESULTS_HEADING, *results]
    with own_files.writing([CARD]):
        write_text(target / CARD, "\n\n".join(part.strip() for part in parts if part) + "\n")


def _header(base_model: str | None) -> str:
    """The Hub's metadata."""
    is_on_hub = base_model and base_model.count("/") == 1 and not Path(base_model).exists()
    base = f"base_model: {json.dumps(base_model)}\n" if is_on_hub else ""
    return f"---\ntags: [mempi]\npipeline_tag: text-generation\n{base}---"


def _in_its_card(source: Path) -> str:
    """A guide that has left its run's folder still has its results there."""
    card = source / CARD
    return card.read_text("utf-8", errors="replace").partition(RESULTS_HEADING)[2].lstrip() if card.exists() else ""


def _measured(source: Path) -> str:
    is_checkpoint = (source / STATE).exists()
    run = source.resolve().parents[is_checkpoint]
    same = (run / "guide").is_dir() and fingerprint(run / "guide") == fingerprint(source)
    if same and (run / RESULTS).exists():
        results = read_json(run / RESULTS, FORMAT)
        where = tables.markdown_text(tables.title(results))
        table = tables.as_markdown(results["results"], results["notes"])
        verdict = _listed(verdict_of(results, run, run))
        return f"On {where}. This guide is `mempi`; brackets hold 95% intervals.\n\n{verdict}\n{table}"
    verdict = _listed(verdict_without_comparison(run)) if same else ""
    step = read_progress(source).step if is_checkpoint else None
    for row in MetricsLog(run / METRICS).read():
        if (row["stage"], row["step"]) == ("validation", step):
            return (
                "On the validation tasks, where its threshold was picked: success {success:.3f}, against "
                "{success_abstain:.3f} without hints; speak rate {speak_rate:.2f}.\n".format(**row)
            ) + (verdict and f"\n{verdict}")
    return verdict


def _listed(sentences: Sequence[str]) -> str:
    return "".join(f"- {tables.markdown_text(sentence)}\n" for sentence in sentences)
