"""Makes an episode table for a run from before there was one, out of what that run did keep.

Such a run has its collection in `trajectories.jsonl` and its comparison in `episodes.jsonl`. Of Stage 2 it has only
counts, in `metrics.jsonl`, and if it was interrupted, the latest hints in a checkpoint and their episodes in journals.
"""

from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mempi.bank.exploration import request_of_try
from mempi.episodes.cost import Cost
from mempi.episodes.records import (
    COLLECTION,
    COMPARISON,
    FITTING,
    GUIDE,
    STAGE_ONE_SEARCH,
    TRAINING,
    VALIDATION,
    Batch,
    Proposal,
    TaskProposals,
    Work,
)
from mempi.episodes.table import EpisodeTable
from mempi.rollout.episode_json import episode_of
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi.runtime.run_folder import CONFIG, EPISODE_TABLE, FORMAT, JOURNALS, RESULTS, read_config
from mempi.types import Context, Episode, Request, Task
from mempi.utils.files import json_object, read_json
from mempi.utils.journal import read_records
from mempi.utils.seeding import digest

IN_FLIGHT = "in_flight.json"
PURPOSE_OF_LINE = {"reinforce": TRAINING, "validation": VALIDATION, "distill_search": STAGE_ONE_SEARCH}
PURPOSE_OF_JOURNAL = {"groups": TRAINING, "validation": VALIDATION, "validation0": VALIDATION}

# From a piece of work, a request and how often it was asked before, to the key under which today's run looks for it.
KeyOf = Callable[[Work, Request, int], str]


def has_no_table(folder: Path) -> bool:
    """Whether the folder holds a run of an earlier release."""
    return (folder / CONFIG).is_file() and not (folder / EPISODE_TABLE).is_dir()


def _any_key(work: Work, request: Request, asking: int) -> str:
    return digest(work, request, asking)[:20]


@dataclass
class Migration:
    """Fills `table` from `folder`. A run that is to go on gives its `world` and `key_of`, and so reuses the episodes.

    `validation_tasks` serves only for the first release, which did not count its episodes.
    """

    folder: Path
    table: EpisodeTable
    validation_tasks: int = 0
    world: str = ""
    key_of: KeyOf = _any_key

    def run(self) -> None:
        """Writes all that can be recovered."""
        config = read_config(self.folder / CONFIG)
        self.table.folder.mkdir(parents=True, exist_ok=True)
        if "algo" in config:
            if _explored(config):
                self._collection(config)
            self._pending_hints(config)
            self._counts(config, self._journals())
        self._comparison()

    def _collection(self, config: Mapping[str, Any]) -> None:
        tries = Counter[str]()
        for record in _records(self.folder / "trajectories.jsonl"):
            episode = episode_of(record)
            task_id = episode.task.id
            request = request_of_try(task_id, tries[task_id], config["collect"]["temperature"], config.get("seed", 0))
            tries[task_id] += 1
            self._add(episode, request, Work(COLLECTION), 0)

    def _pending_hints(self, config: Mapping[str, Any]) -> None:
        """Those of the batches that a pipeline was playing at its last checkpoint."""
        checkpoints = sorted(self.folder.glob("checkpoints/step-*"))
        if not checkpoints or not (checkpoints[-1] / IN_FLIGHT).is_file():
            return
        for batch in read_json(checkpoints[-1] / IN_FLIGHT, FORMAT)["batches"]:
            work = Work(PURPOSE_OF_JOURNAL[batch["kind"]], batch["step"])
            share_repeats = batch.get("share_repeats", False) or work.purpose == VALIDATION
            tasks = tuple(self._proposals(work, record, share_repeats) for record in batch["records"])
            self.table.add_batch(Batch(work, tasks, batch["sampled_after"]))

    def _proposals(self, work: Work, record: Mapping[str, Any], share_repeats: bool) -> TaskProposals:
        context = Context(
            Task(**record["task"]), record["observation"], screenshot=b64decode(record["screenshot"]) or None
        )
        askings = Counter[Request]()
        proposals = []
        for sample in record["samples"]:
            request = Request(context.task.id, (sample["text"] or None) if sample else None)
            proposal = Proposal(request.hint, self.key_of(work, request, askings[request]))
            askings[request] += not share_repeats
            if sample:
                proposal = replace(
                    proposal,
                    proposer=GUIDE,
                    token_ids=tuple(sample["ids"]),
                    log_probs=tuple(sample["log_probs"]),
                    cut_off=sample["cut_off"],
                    is_sampled=work.purpose == TRAINING,
                )
            proposals.append(proposal)
        return TaskProposals(context.task.id, tuple(proposals), context, record["speak_probability"])

    def _journals(self) -> set[Work]:
        """Takes in the episodes of Stage 2's last steps, and returns those pieces of work."""
        askings = Counter[tuple[Work, Request]]()
        for path in sorted(self.folder.glob(f"{JOURNALS}/*/step-*")):
            _, step, kind, *_ = path.name.split("-")
            work = Work(PURPOSE_OF_JOURNAL.get(kind, VALIDATION), int(step))
            for _, record in read_records(path):
                if "outcome" in record:  # and not an endpoint's reply
                    episode = episode_of(record)
                    request = Request(episode.task.id, episode.hint)
                    self._add(episode, request, work, askings[work, request])
                    askings[work, request] += 1
        return {work for work, _ in askings}

    def _counts(self, config: Mapping[str, Any], recovered: set[Work]) -> None:
        algo = config["algo"]
        planned = {TRAINING: algo["tasks_per_step"] * algo["group_size"], VALIDATION: 2 * self.validation_tasks}
        for line in MetricsLog(self.folder / METRICS).read():
            purpose = PURPOSE_OF_LINE.get(line["stage"])
            if purpose is None:
                continue
            work = Work(purpose, None if purpose == STAGE_ONE_SEARCH else line["step"])
            if work in recovered:
                continue
            if "episodes" in line:
                tokens = line.get("agent_tokens")
                self.table.add_unrecorded(
                    work, Cost(round(line["episodes"]), None if tokens is None else round(tokens))
                )
            else:
                self.table.add_unrecorded(work, Cost(planned[purpose], None, estimated=True))

    def _comparison(self) -> None:
        """Only a first attempt's request can be told from its episode, so only those can be reused."""
        for record in _records(self.folder / "episodes.jsonl"):
            episode = episode_of(record)
            attempt = record.get("attempt", 0)
            request = Request(episode.task.id, episode.hint, seed=-attempt)
            self._add(episode, request, Work(COMPARISON, memory=record["memory"]), 0, len(episode.hints) <= 1)
        results = read_json(self.folder / RESULTS, FORMAT) if (self.folder / RESULTS).is_file() else {}
        for row in results.get("results", ()):
            if row.get("fit_episodes"):
                work = Work(FITTING, memory=row["memory"])
                self.table.add_unrecorded(work, Cost(row["fit_episodes"], row.get("fit_tokens")))

    def _add(self, episode: Episode, request: Request, work: Work, asking: int, is_reusable: bool = True) -> None:
        key = (self.key_of if is_reusable else _any_key)(work, request, asking)
        self.table.add_episode(replace(episode, key=key), request, work, self.world)


def _explored(config: Mapping[str, Any]) -> bool:
    """Whether the agent played the run's trajectories, and they are not from logs or from the tasks' solutions."""
    environments = [config["env"], *config["mix"].values()]
    sources = {config["collect"].get("source") or node.get("collect_source") for node in environments}
    is_own_loop = "tasks" in config["env"] and ("run" in config["env"] or "command" in config["env"])
    return not config.get("logs") and (is_own_loop or not sources & {"reference", "auto"})


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if path.is_file():
        with path.open("rb") as lines:
            yield from filter(None, map(json_object, lines))
