"""Running one of TRL's trainers on a guide, with mempi's progress lines in place of its own output."""

from typing import Any

from transformers import PrinterCallback, TrainerCallback

from mempi.guide.guide import Guide
from mempi.utils.progress import Progress


class _Report(TrainerCallback):
    def __init__(self, label: str) -> None:
        self._label = label

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._progress = Progress(self._label, state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            shown = "reward" if "reward" in logs else "loss"
            self._progress.advance(state.global_step - self._progress.done, f"{shown} {logs[shown]:.3f}")


def quiet_options(guide: Guide, scratch: str, seed: int) -> dict[str, Any]:
    """Trainer arguments that turn off saving, reporting and mixed precision. `scratch` is a throwaway folder."""
    return {
        "output_dir": scratch,
        "remove_unused_columns": False,
        "bf16": False,  # the guide casts its own arithmetic
        "activation_checkpointing": False,
        "use_cpu": guide.backbone.device.type == "cpu",
        "dataloader_pin_memory": False,
        "seed": seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def on_one_device(config: Any) -> Any:
    """Keeps a trainer's config to one GPU. Seeing several, it would spread its batch over them with `DataParallel`."""
    config._n_gpu = min(config.n_gpu, 1)
    return config


def run_trainer(trainer: Any, guide: Guide, label: str) -> None:
    """Trains to the end, logging progress under `label`, and leaves the guide in evaluation mode.

    It uses the trainer up: its reference cycles would keep the model and the optimiser's state.
    """
    trainer.guide = guide
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Report(label))
    try:
        trainer.train()
    finally:
        vars(trainer).clear()
        guide.zero_grad()
        guide.eval()
