"""`evaluate`: a comparison from Python. The `mempi-eval` command calls it too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi import Agent, Memory, Rollout, RolloutFunction, Suite
from mempi.errors import require
from mempi.runtime.process import borrowed_process
from mempi.runtime.run_folder import FORMAT, RESULTS
from mempi.utils.files import read_json
from mempi_configs.arguments import config_of_call
from mempi_configs.schema import EvalConfig


@dataclass
class EvaluationResult:
    """A finished comparison. Its tables and `report.html` are in `folder`."""

    folder: Path

    def __post_init__(self) -> None:
        path = self.folder / RESULTS  # read at once, as a later call may write over it
        self._stored = read_json(path, FORMAT) if path.exists() else {}

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """The rows of results.json, by memory. In a merged table of several sections, by `<section>/<memory>`."""
        rows = self._stored.get("results", [])
        sections = len({row.get("suite") for row in rows}) > 1
        return {f"{row['suite']}/{row['memory']}" if sections else row["memory"]: row for row in rows}

    @property
    def failed(self) -> dict[str, str]:
        """The memories that have no row, each with the cause."""
        return dict(self._stored.get("failed", {}))

    def require_complete(self) -> None:
        """Raises a MempiError if a memory failed."""
        causes = "; ".join(f"{name} ({cause})" for name, cause in self.failed.items())
        require(not self.failed, f"the table lacks {causes}. The other rows are written, and will not be played again")


def evaluate(
    run: RolloutFunction | None = None,
    tasks: Any = None,
    *,
    output_dir: str | Path | None = None,
    overrides: Sequence[str] = (),
    config: EvalConfig | None = None,
    env: Suite | Rollout | None = None,
    agent: Agent | None = None,
    memories: Mapping[str, Memory] | None = None,
) -> EvaluationResult:
    """Plays the same tasks with each memory, and writes the table and the report.

    Args:
        run: Your agent, as `run(task, hint)`, sync or async. Without it, `env` and `agent` play.
        tasks: For `run`: a list, which is split by a hash of each id; a mapping from `train`, `validation` and `test`
            to lists; or a file. An item is a `Task`, a mapping with its fields, or a string, which is a goal.
        output_dir: Where everything is written. An interrupted comparison goes on from what is there.
        overrides: The command line's options, such as `["run=out", "memories=[none,mempi]"]`. They win over `config`.
        config: The same options, typed.
        env: A suite for the Gymnasium loop, or a rollout of your own.
        agent: The agent in the Gymnasium loop.
        memories: Your own, by name. They are compared beside the default ones, unless `overrides` lists the memories.
    """
    with borrowed_process():
        plugins = {"env": env, "agent": agent}
        checked = config_of_call("eval", run, tasks, output_dir, overrides, config, memories, plugins)
        from mempi_eval import pipeline, sending  # slow to import, so only once the config has been checked

        job = sending.send_runs if checked.send else pipeline.run_merge if checked.merge else pipeline.run_evaluation
        folder = job(checked)
    return EvaluationResult(folder.absolute())
