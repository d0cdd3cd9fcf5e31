"""A training run: collect, distil, reinforce, export, compare. Whatever its folder already holds is not done again."""

import logging
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from mempi.agents.spending import Meter
from mempi.bank.bank import Bank, Hinter, load_bank, save_bank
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
from mempi_eval.assembly import open_bank, open_runner
from mempi_eval.comparison import Comparison
from mempi_eval.report.publish import publish
from mempi_eval.results import FORMAT, RESULTS
from mempi_eval.run_folder import BANK, USAGE, claim, folder_for, record_run
from mempi_eval.tracking import METRICS, MetricsLog, Tracker
from mempi_train.collect import TRAJECTORIES, collect, import_logs
from mempi_train.distill import distill, new_guide
from mempi_train.reinforce.checkpoints import Checkpoints
from mempi_train.reinforce.loop import reinforce

log = logging.getLogger(__name__)

COMPARISON_KEYS = ("memories", "memory", "split", "tokenizer", "eval_agent", "compare", "llm", "memory_models")


def train(config: TrainConfig) -> None:
    meter = Meter(**asdict(config.spending))
    with open_runner(config, ["train", "validation", config.split], meter) as runner:
        _check(config)
        hinter = build("hinter", config.hinter, meter=meter)
        final_agent = config.eval_agent and build("eval_agent", config.eval_agent, suite=runner.suite, meter=meter)
        own_bank = open_bank(Path(config.bank), runner) if config.bank else None
        folder = folder_for(config, runner.suite.name)
        has_stage_one = config.distill.enabled or config.guide.checkpoint
        names = [name for name in config.compared if name != "distilled" or has_stage_one]
        comparison = Comparison(config, names, folder, final_agent or runner.agent, meter)
        tracker = build("logger", config.logger)

        with claim(folder, config, COMPARISON_KEYS) as changed, tracker.tracking(folder, asdict(config), "train"):
            log.info("run folder: %s", folder)
            meter.keep_in(folder / USAGE)
            run = _Run(config, runner, hinter, folder, tracker)
            if own_bank or config.logs:
                run.adopt(own_bank or open_bank(import_logs(config, hinter) / BANK, runner))
            if changed:
                (folder / RESULTS).unlink(missing_ok=True)
            record_run(folder, config)
            if config.stop_after:
                return print(run.make_first_stages())
            run.make_guide()
            for kind, path in {"bank": folder / BANK, "guide": folder / "guide"}.items():
                if path.exists():
                    tracker.artifact(kind, path)
            if names:
                if not (folder / RESULTS).exists():
                    if final_agent:
                        runner.use_agent(final_agent)
                    comparison.run(runner, lambda: run.bank, folder)
                publish(read_json(folder / RESULTS, FORMAT), folder, tracker, folder / METRICS)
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
    bind("algo.reward", config.algo.reward)
    bind("algo.advantage", config.algo.advantage)


class _Run:
    def __init__(self, config: TrainConfig, runner: Runner, hinter: Hinter, folder: Path, tracker: Tracker) -> None:
        self.config, self.runner, self.hinter, self.folder, self.tracker = config, runner, hinter, folder, tracker

    def make_first_stages(self) -> str:
        if self.config.stop_after == "bank":
            return f"bank of {len(self.bank)} hints: {self.folder / BANK}"
        require(self.config.distill.enabled, "stop_after=distill needs distill.enabled=true")
        self._starting_guide()
        return f"Stage 1 guide: {self.folder / 'distilled'}"

    def adopt(self, bank: Bank) -> None:
        path = self.folder / BANK
        require(
            not path.exists() or load_bank(path) == bank,
            f"{self.config.bank or self.config.logs} has changed since the run in {self.folder} began; "
            "choose another output_dir",
        )
        save_bank(path, bank)

    @cached_property
    def bank(self) -> Bank:
        if not (self.folder / BANK).exists():
            stage = collect(self.config, self.runner, self.hinter)
            copy(stage / TRAJECTORIES, self.folder / TRAJECTORIES)
            save_bank(self.folder / BANK, load_bank(stage / BANK))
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
        # A user's checkpoint comes with no bank unless they give one, and none is collected just to rehearse it.
        wanted = not config.guide.checkpoint and (config.distill.enabled or config.algo.imitation_weight)
        lessons = self.bank if wanted or config.bank or config.logs else []
        checkpoints, metrics = Checkpoints(self.folder / "checkpoints"), MetricsLog(self.folder / METRICS, self.tracker)
        best = reinforce(guide, self.runner, lessons, config.algo, config.seed, checkpoints, metrics)
        log.info("exporting %s, the best on validation", best.name)
        checkpoints.export(best, self.folder / "guide")

    def _starting_guide(self) -> Guide:
        config, distilled = self.config, self.folder / "distilled"
        if not distilled.exists():
            if config.guide.checkpoint:
                Checkpoints.export(Path(config.guide.checkpoint), distilled)
            elif config.distill.enabled:
                stage = distill(config, self.bank, self.tracker)
                copy(stage / METRICS, self.folder / METRICS)
                copy(stage / "guide", distilled)
            else:
                return new_guide(config)
        return Guide.from_pretrained(distilled, config.guide.device, config.guide.dtype)
