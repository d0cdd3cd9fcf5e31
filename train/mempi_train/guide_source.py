"""What `mempi-export` and `mempi-serve` take from the run around a guide, and from their own options."""

from pathlib import Path

from mempi.errors import MempiError, require
from mempi.guide.guide import Guide
from mempi.guide.storage import SETTINGS, read_settings
from mempi.runtime.training_record import EXPORTED, STAGE_ONE, TrainingRecord


def run_of(folder: Path) -> Path | None:
    """The run's folder that holds this guide, checkpoint or memory in its usual place, if one does."""
    folder = folder.resolve()
    if folder.parent.name in ("checkpoints", "memories", "learned"):
        run = folder.parents[1]
    elif folder.name in (EXPORTED, STAGE_ONE):
        run = folder.parent
    else:
        return None
    try:
        TrainingRecord.read(run)
    except MempiError:  # the user's own project, with a config.yaml of its own
        return None
    return run


def task_pattern_of(folder: Path) -> str | None:
    """The pattern that is stored with a guide. For a memory, or a guide without one, it is that of its run."""
    if (folder / SETTINGS).is_file() and (stored := read_settings(folder).task_pattern):
        return stored
    record = TrainingRecord.read(run_of(folder))
    return record.config["collect"].get("task_pattern") if record and record.config.get("logs") else None


def check_threshold(guide: Guide, threshold: float | None) -> None:
    """Refuses a threshold that would silence a guide only because its decision head is untrained."""
    is_untrained = not (guide.head.weight.any() or guide.head.bias.any())
    require(
        threshold is None or threshold <= 0.5 or not is_untrained,
        f"this guide's decision head is untrained, as after Stage 1, and gives every task 0.5, so with "
        f"threshold={threshold} it would never speak; leave the option out",
    )
