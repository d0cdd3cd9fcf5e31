"""What `mempi-feedback` does."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from mempi.feedback.effect import MIN_SCORES, effect
from mempi.feedback.store import FeedbackStore
from mempi.feedback.update import update_guide
from mempi.feedback.versions import Versions
from mempi.guide.guide import Guide
from mempi_configs.devices import DeviceChoice, log_devices, require_usable_gpus
from mempi_configs.schema import FeedbackConfig
from mempi_train.rl.checkpoints import guide_in


def run_feedback(config: FeedbackConfig) -> None:
    """A server may be using the store meanwhile. It takes up a new version by itself."""
    with closing(FeedbackStore(Path(config.store))) as store:
        versions = Versions(store.folder)
        if config.checkpoint:
            versions = versions.line_of(guide_in(Path(config.checkpoint)))
        match config.action:
            case "report":
                print("\n".join(_report(effect(store.outcomes()), versions.latest_versions)))
            case "update":
                _update(config, store, versions.pinned())
            case "rollback":
                print(f"back to version {versions.roll_back()}")
            case "delete":
                store.delete(config.id or "")
                print(f"deleted {config.id}")


def _update(config: FeedbackConfig, store: FeedbackStore, versions: Versions) -> None:
    if config.device == "auto":
        require_usable_gpus(1, "device=cpu")
    log_devices({"guide": DeviceChoice(config.device, config.dtype)})
    parent = versions.current
    guide = Guide.from_pretrained(versions.folder(parent), config.device, config.dtype)
    verdict = update_guide(guide, store.scored(config.update.records), config.update)
    print(f"on the gate's records: p = {verdict.p_value:.2g}, and a cautious gain of {verdict.gain:+.3f}")
    if verdict.refusal:
        print(f"rejected, as {verdict.refusal}; version {parent} stays")
        return
    with tempfile.TemporaryDirectory(prefix=".update-", dir=store.folder) as scratch:
        guide.save_pretrained(Path(scratch, "guide"))
        version = versions.promote(Path(scratch, "guide"), parent)
    print(f"accepted: version {version} replaces {parent}, and is in {versions.folder(version)}")


def _report(found: dict[str, Any], latest_versions: Sequence[str]) -> Iterator[str]:
    yield f"The guide's effect on the mean score, with its 95% interval: {_effect(found)}"
    for period in found["periods"]:
        served = " (the latest of its guide)" if period["version"] in latest_versions else ""
        yield f"\nversion {period['version']}{served}, with {period['holdout']:.0%} held out: {_effect(period)}"
        for arm, own in period["arms"].items():
            mean = "" if own["mean"] is None else f", with a mean of {own['mean']:.3f}"
            yield f"  {arm:<10}{own['scored']:,} of {own['conversations']:,} conversations have a score{mean}"


def _effect(found: dict[str, Any]) -> str:
    is_lopsided = any(period["lopsided"] for period in found.get("periods", [found]))
    if found["effect"] is None and is_lopsided:
        return "unknown, since one arm is scored much more often than the other; send a score for failures too"
    if found["effect"] is None:
        return f"unknown until {MIN_SCORES} usual and {MIN_SCORES} held-out conversations have a score"
    return "{:+.3f} [{:+.3f}, {:+.3f}]".format(found["effect"], *found["interval"])
