"""A training run: collect, distil, reinforce, export, compare. Whatever its folder already holds is not done again."""

import logging
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from mempi.bank.bank import Bank, load_bank, save_bank
from mempi.errors import require
from mempi.files import copy, read_json
from mempi.guide.backbone import check_backbone
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import read_settings
from mempi.pretrained import load_tokenizer, pick_device, pick_dtype
from mempi.rollout.runner import Runner
from mempi_configs.plugins import bind, build
from mempi_configs.schema import TrainConfig
from mempi_eval.assembly import make_memories, make_runner, open_bank
from mempi_eval.evaluate import RESULTS, evaluate
from mempi_eval.results import FORMAT, print_table
from mempi_eval.run_folder import BANK, claim, folder_for, record_run
from mempi_eval.tracking import METRICS, MetricsLog
from mempi_train.collect import TRAJECTORIES, collect
from mempi_train.distill import distill, new_guide
from mempi_train.reinforce.checkpoints import Checkpoints
from mempi_train.reinforce.loop import reinforce

log = logging.getLogger(__name__)

COMPARISON_KEYS = ("memories", "memory", "split", "tokenizer")


def train(config: TrainConfig) -> None:
    with closing(make_runner(config, ["train", "validation", config.split])) as runner:
        _check(config)
        own_bank = open_bank(Path(config.bank), runner) if config.bank else None
        folder = folder_for(config, runner.suite.name)
        has_stage_one = config.distill.enabled or config.guide.checkpoint
        names = [name for name in config.memories if name != "distilled" or has_stage_one]
        memories = make_memories(config, names, folder)

        with claim(folder, config, may_change=COMPARISON_KEYS) as changed:
            log.info("run folder: %s", folder)
            run = _Run(config, runner, folder)
            if own_bank:
                run.adopt(own_bank)
            if changed:
                (folder / RESULTS).unlink(missing_ok=True)
            record_run(folder, config)
            run.make_guide()
            if memories and not (folder / RESULTS).exists():
                evaluate(runner, memories, config.split, lambda: run.bank, config.tokenizer, folder)
    if memories:
        print_table(read_json(folder / RESULTS, FORMAT))
    print(f"guide: {folder / 'guide'}")


def _check(config: TrainConfig) -> None:
    """Finds now what would otherwise stop the run in a later stage."""
    pick_dtype(config.guide.dtype, pick_device(config.guide.device))
    if config.guide.checkpoint:
        read_settings(Path(config.guide.checkpoint))
    else:
        PromptFormat(**asdict(config.guide.prompt))
        check_backbone(config.guide.model)
    load_tokenizer(config.tokenizer)
    build("hinter", config.hinter)
    bind("algo.reward", config.algo.reward)
    bind("algo.advantage", config.algo.advantage)


class _Run:
    def __init__(self, config: TrainConfig, runner: Runner, folder: Path) -> None:
        self.config, self.runner, self.folder = config, runner, folder

    def adopt(self, bank: Bank) -> None:
        path = self.folder / BANK
        require(
            not path.exists() or load_bank(path) == bank,
            f"{self.config.bank} has changed since the run in {self.folder} began; choose another output_dir",
        )
        save_bank(path, bank)

    @cached_property
    def bank(self) -> Bank:
        if not (self.folder / BANK).exists():
            stage = collect(self.config, self.runner)
            for name in (TRAJECTORIES, BANK):
                copy(stage / name, self.folder / name)
        return open_bank(self.folder / BANK, self.runner)

    def make_guide(self) -> None:
        if (self.folder / "guide").exists():
            log.info("the guide is already trained")
            return
        config, guide = self.config, self._starting_guide()
        if not config.algo.steps:
            guide.save_pretrained(self.folder / "guide")
            return
        log.info("Stage 2: %d steps", config.algo.steps)
        distilled_here = config.distill.enabled and not config.guide.checkpoint
        lessons = self.bank if distilled_here or config.bank or config.algo.imitation_weight else []
        checkpoints, metrics = Checkpoints(self.folder / "checkpoints"), MetricsLog(self.folder / METRICS)
        best = reinforce(guide, self.runner, lessons, config.algo, config.seed, checkpoints, metrics)
        log.info("exporting %s, the best on validation", best.name)
        checkpoints.export(best, self.folder / "guide")

    def _starting_guide(self) -> Guide:
        config, distilled = self.config, self.folder / "distilled"
        if not distilled.exists():
            if config.guide.checkpoint:
                Checkpoints.export(Path(config.guide.checkpoint), distilled)
            elif config.distill.enabled:
                stage = distill(config, self.bank)
                copy(stage / METRICS, self.folder / METRICS)
                copy(stage / "guide", distilled)
            else:
                return new_guide(config)
        return Guide.from_pretrained(distilled, config.guide.device, config.guide.dtype)
