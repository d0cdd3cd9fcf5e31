"""A training run: collect, distil, reinforce, export, compare. Whatever its folder already holds is not done again."""

import logging
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from mempi.bank.bank import Bank, Hinter, load_bank, save_bank
from mempi.bank.corrupting import corrupt
from mempi.errors import require, require_extra
from mempi.guide.guide import Guide
from mempi.rollout.scheduler import Runner
from mempi.utils.files import copy, read_json
from mempi.utils.spending import Meter
from mempi_configs.plugins import build
from mempi_configs.schema import TrainConfig
from mempi_eval.assembly import open_bank, open_runner
from mempi_eval.comparison import Comparison
from mempi_eval.ranks import playing
from mempi_eval.ranks.launch import run_on_ranks
from mempi_eval.ranks.team import Team
from mempi_eval.report.publish import publish
from mempi_eval.results import FORMAT, RESULTS
from mempi_eval.run_folder import BANK, USAGE, claim, folder_for, record_run
from mempi_eval.time_report import report_time, timekeeping
from mempi_eval.tracking import METRICS, MetricsLog, NoMetrics, Tracker, log_artifacts
from mempi_train.card import write_card
from mempi_train.collect import TRAJECTORIES, collect, import_logs
from mempi_train.distill import distill, new_guide, train_guide
from mempi_train.engine.crew import Crew
from mempi_train.preflight import check_training
from mempi_train.reinforce.checkpoints import Checkpoints
from mempi_train.reinforce.loop import reinforce
from mempi_train.reinforce.stage import Stage

log = logging.getLogger(__name__)

COMPARISON_KEYS = ("memories", "memory", "split", "tokenizer", "eval_agent", "compare", "llm", "memory_models")


def train(config: TrainConfig) -> None:
    if config.distributed.strategy != "ddp":
        require_extra("deepspeed", "deepspeed")
    run_on_ranks(config, _lead, _follow)


def _lead(config: TrainConfig, team: Team) -> None:
    meter = Meter(**asdict(config.spending))
    splits = ["train", "validation", config.split]
    with timekeeping(), open_runner(config, splits, meter, team.players) as runner:
        playing.lead(team, runner, splits, meter)
        check_training(config)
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
            run = _Run(config, runner, hinter, folder, tracker, Crew(team, config.distributed))
            if own_bank or config.logs:
                run.adopt(own_bank or open_bank(import_logs(config, hinter) / BANK, runner))
            if changed:
                (folder / RESULTS).unlink(missing_ok=True)
            record_run(folder, config)
            if config.stop_after:
                return print(run.make_first_stages())
            run.make_guide()
            run.disband()
            if names:
                if not (folder / RESULTS).exists():
                    if final_agent:
                        team.order("use_eval_agent")
                        runner.use_agent(final_agent)
                    comparison.run(runner, lambda: run.bank, folder)
                publish(read_json(folder / RESULTS, FORMAT), folder, tracker, folder / METRICS)
            write_card(folder / "guide", folder / "guide")
            log_artifacts(tracker, folder / BANK, folder / "guide")
            report_time(folder, tracker)
    print(f"guide: {folder / 'guide'}")


def _follow(config: TrainConfig, team: Team) -> None:
    crew = Crew(team, config.distributed)

    def stage_one(_: Runner, bank: str, scratch: str) -> None:
        train_guide(config, load_bank(Path(bank)), crew, Path(scratch), NoMetrics())

    def stage_two(runner: Runner, folder: str, rehearse: bool) -> None:
        _reinforce(config, runner, Path(folder), rehearse, NoMetrics(), crew)

    def use_eval_agent(runner: Runner) -> None:
        runner.use_agent(build("eval_agent", config.eval_agent, suite=runner.suite, meter=team.meter))

    jobs = {"distill": stage_one, "reinforce": stage_two, "use_eval_agent": use_eval_agent}
    playing.follow(config, team, {**jobs, "disband": lambda _: crew.disband()})  # type: ignore[dict-item]


def _starting_guide(config: TrainConfig, folder: Path) -> Guide:
    if (folder / "distilled").exists():
        return Guide.from_pretrained(folder / "distilled", config.guide.device, config.guide.dtype)
    return new_guide(config)


def _reinforce(
    config: TrainConfig, runner: Runner, folder: Path, rehearse: bool, metrics: MetricsLog, crew: Crew
) -> Path:
    crew.release()
    guide = _starting_guide(config, folder)
    bank = load_bank(folder / BANK) if rehearse else []
    checkpoints = Checkpoints(folder / "checkpoints", config.checkpoints.keep)
    return reinforce(Stage(guide, runner, bank, config.algo, config.seed, checkpoints, crew, config.sampler), metrics)


@dataclass
class _Run:
    config: TrainConfig
    runner: Runner
    hinter: Hinter
    folder: Path
    tracker: Tracker
    crew: Crew

    def make_first_stages(self) -> str:
        if self.config.stop_after == "bank":
            return f"bank of {len(self.bank)} hints: {self.folder / BANK}"
        require(self.config.distill.enabled, "stop_after=distill needs distill.enabled=true")
        self._make_distilled()
        self.disband()
        return f"Stage 1 guide: {self.folder / 'distilled'}"

    def disband(self) -> None:
        self.crew.team.order("disband")
        self.crew.disband()

    def adopt(self, bank: Bank) -> None:
        path = self.folder / BANK
        bank = corrupt(bank, self.config.corrupt_bank, self.config.seed)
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
            self.adopt(load_bank(stage / BANK))
        return open_bank(self.folder / BANK, self.runner)

    def make_guide(self) -> None:
        if (self.folder / "guide").exists():
            log.info("the guide is already trained")
            return
        self._make_distilled()
        config = self.config
        folder = self.folder
        if not config.algo.steps:
            _starting_guide(config, folder).save_pretrained(folder / "guide")
            return
        # A user's checkpoint comes with no bank unless they give one, and none is collected just to rehearse it.
        wanted = not config.guide.checkpoint and (config.distill.enabled or config.algo.imitation_weight)
        rehearse = bool((wanted or config.bank or config.logs) and self.bank)
        log.info("Stage 2: %d steps", config.algo.steps)
        self.crew.team.order("reinforce", folder=str(folder.absolute()), rehearse=rehearse)
        best = _reinforce(config, self.runner, folder, rehearse, MetricsLog(folder / METRICS, self.tracker), self.crew)
        log.info("exporting %s, the best on validation", best.name)
        Checkpoints.export(best, folder / "guide")

    def _make_distilled(self) -> None:
        config = self.config
        distilled = self.folder / "distilled"
        if distilled.exists():
            return
        if config.guide.checkpoint:
            Checkpoints.export(Path(config.guide.checkpoint), distilled)
        elif config.distill.enabled:
            stage = distill(config, self.bank, self.folder / BANK, self.crew, self.tracker)
            copy(stage / METRICS, self.folder / METRICS)
            copy(stage / "guide", distilled)
