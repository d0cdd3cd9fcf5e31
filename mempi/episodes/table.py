"""The episode table of one folder. Only an index is kept in memory, and a row is read when it is asked for."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from threading import RLock

from mempi.bank.secrets import episode_without_secrets, shared_secrets
from mempi.episodes.batch_json import PROPOSALS, batch_id, batch_rows, task_proposals_of
from mempi.episodes.cost import Cost, total
from mempi.episodes.records import (
    COLLECTION,
    COMPARISON,
    SEARCH,
    TRAINING,
    Batch,
    EpisodeRow,
    Record,
    TaskProposals,
    Work,
)
from mempi.episodes.row_files import Place, RowFiles
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.types import Episode, Request
from mempi.utils.secrets import hide_secrets

EPISODE = "episode"
CLOSED = "closed"  # a batch that was learned from without some of its episodes
UNRECORDED = "unrecorded"  # a count of episodes that an earlier release paid for, and did not keep
ROW_FIELDS = [field.name for field in fields(EpisodeRow) if not field.name.startswith("_")]


class EpisodeTable:
    """Proposals and episodes, by key. `split_of` has each task's split, for the rows that this process writes."""

    def __init__(self, folder: Path, rank: int = 0, split_of: Mapping[str, str] | None = None) -> None:
        self.rank = rank
        self._files = RowFiles(folder, rank)
        self._split_of = split_of or {}
        self._lock = RLock()
        self._settled: dict[str, Place] = {}  # the episodes that are no faults, by key
        self._extra_tries = Counter[str]()  # by key: its faults, and the probes that they led to
        self._costs = defaultdict[Work, Cost](Cost)
        self._hinted_cost = Cost()
        self._row_count = 0
        self._borrowed_count = 0
        self._works: set[Work] = set()
        self._batch_ids: set[str] = set()
        self._closed_batch_ids: set[str] = set()
        self._unfinished_batches: dict[str, list[tuple[Place, Record]]] = {}  # by writer
        self._guide_batches: dict[Work, list[Place]] = {}  # the latest for each of Stage 2's pieces of work
        self._collected = defaultdict[str, list[Place]](list)  # by training task
        self._trained_on = defaultdict[str, list[tuple[Work, Place]]](list)  # likewise
        self.secrets: set[str] = set()  # that this process's episodes have named; they are never written
        self.catch_up(self._files.writers())

    @property
    def folder(self) -> Path:
        """Where its files are."""
        return self._files.folder

    @property
    def writer(self) -> str | None:
        """The name under which this process writes. None until it has written."""
        return self._files.writer

    def catch_up(self, writers: Iterable[str | None]) -> None:
        """Takes in what those other writers have added. They are named, as a listing can lag on a cluster."""
        with self._lock:
            for place, row in self._files.new_rows(filter(None, writers)):
                self._index(place, row)

    # Writing

    def add_batch(self, batch: Batch) -> None:
        """Call it before any of the batch is played. A batch that the table already has is not written again."""
        is_from_guide = batch.guide_step is not None
        if batch.tasks and (is_from_guide or batch_id(batch) not in self._batch_ids):
            self._append(batch_rows(batch, self._split_of))

    def add_episode(
        self,
        episode: Episode,
        request: Request,
        work: Work,
        world: str,
        borrowed: bool = False,
        is_probe: bool = False,
    ) -> None:
        """Writes one try, under the episode's own `key`. Secrets are hidden, since the table outlasts the run."""
        row = {
            "row": EPISODE,
            **asdict(work),
            "task_id": request.task_id,
            "split": self._split_of.get(request.task_id),
            "hint": request.hint and hide_secrets(request.hint),
            "temperature": request.temperature,
            "seed": request.seed,
            "outcome": episode.outcome,
            "fault_kind": episode.fault_kind,
            "score": episode.score,
            "tokens": episode.tokens,
            "cost": episode.cost,
            "seconds": episode.seconds,
            "world": world,
            "key": episode.key,
            "borrowed": borrowed,
            "is_probe": is_probe,
        }
        self.secrets.update(shared_secrets([episode]))
        self._append([(row, episode_record(episode_without_secrets(episode)))])

    def close_batch(self, batch: Batch) -> None:
        """Its episodes that are still missing will never be played, so a resumed run learns from the same ones."""
        if not all(map(self.has, batch.episode_keys)) and not self.is_closed(batch):
            self._append([({"row": CLOSED, **asdict(batch.work), "batch": batch_id(batch)}, None)])

    def add_unrecorded(self, work: Work, cost: Cost) -> None:
        """Counts episodes that were paid for before there was a table, and are lost."""
        self._append([({"row": UNRECORDED, **asdict(work), **asdict(cost)}, None)])

    # Reading

    def has(self, key: str) -> bool:
        """Whether that episode has been played to an outcome that is no fault."""
        return key in self._settled

    def is_closed(self, batch: Batch) -> bool:
        """Whether `close_batch` gave up any of its episodes."""
        return batch_id(batch) in self._closed_batch_ids

    def episode(self, key: str) -> Episode | None:
        """The episode with that key. None if it has not been played, or only to faults."""
        place = self._settled.get(key)
        return self._episode_at(place, self._files.row(place)) if place else None

    def guide_batch(self, work: Work) -> Batch | None:
        """What was last proposed for that piece of Stage 2."""
        places = self._guide_batches.get(work)
        if not places:
            return None
        first = self._files.row(places[0])
        tasks = tuple(map(self._task_proposals_at, places))
        return Batch(work, tasks, first["guide_step"], first["budget_share"])

    def last_step(self) -> int:
        """The last step of Stage 2 for which hints were proposed."""
        return max((work.step or 0 for work in self._guide_batches if work.purpose == TRAINING), default=0)

    def collected(self, task_id: str, world: str) -> list[EpisodeRow]:
        """The collection's episodes of a training task, in the order of their keys."""
        rows = [self._episode_row(place, self._files.row(place)) for place in self._collected.get(task_id, ())]
        return sorted((row for row in rows if row.world == world), key=lambda row: row.key)

    def trained_on(self, task_id: str, first_step: int, last_steps: Mapping[str, int]) -> list[TaskProposals]:
        """What Stage 2 proposed for a training task, by step. `last_steps` has the last one to give, by purpose."""
        entries = self._trained_on.get(task_id, ())
        wanted = [
            (work, place) for work, place in entries if first_step <= (work.step or 0) <= last_steps[work.purpose]
        ]
        wanted.sort(key=lambda entry: (entry[0].step, entry[0].purpose == SEARCH))
        return [self._task_proposals_at(place) for _, place in wanted]

    def tasks_trained_on(self, last_step: int) -> list[str]:
        """Those that Stage 2 has drawn up to that step, in order of id."""
        first_steps = {task_id: min(work.step or 0 for work, _ in works) for task_id, works in self._trained_on.items()}
        return sorted(task_id for task_id, step in first_steps.items() if step <= last_step)

    def episode_rows(self) -> Iterator[EpisodeRow]:
        """Every try, in the order of the files."""
        for place, row in self._files.all_rows():
            if row["row"] == EPISODE:
                yield self._episode_row(place, row)

    # Counting

    @property
    def size(self) -> int:
        """How many episodes the folder's budget has been charged for."""
        return self._row_count

    @property
    def paid_count(self) -> int:
        """How many of those this folder paid for itself."""
        return self._row_count - self._borrowed_count

    @property
    def tries_per_episode(self) -> float:
        """1, or more where faults have had to be retried."""
        return 1 + self._extra_tries.total() / max(len(self._settled), 1)

    @property
    def hint_surcharge(self) -> float:
        """How many times the mean episode's tokens a hinted one has used, and at least 1."""
        with self._lock:
            overall, hinted = total(self._costs.values()), self._hinted_cost
        if not (overall.tokens and hinted.tokens):
            return 1.0
        return max((hinted.tokens / hinted.episodes) / (overall.tokens / overall.episodes), 1.0)

    def tries(self, key: str) -> int:
        """How many rows have that key."""
        return self.has(key) + self._extra_tries[key]

    def played(
        self, purposes: Collection[str], steps: Collection[int] | None = None, memory: str | None = None
    ) -> Cost:
        """What was played for those purposes: all of it, or only at some `steps` of Stage 2, or for one `memory`."""
        with self._lock:
            costs = [(work, cost) for work, cost in self._costs.items() if work.purpose in purposes]
        return total(
            cost for work, cost in costs if (steps is None or work.step in steps) and memory in (None, work.memory)
        )

    def played_apart_from(self, purposes: Collection[str]) -> Cost:
        """All that was played for other purposes."""
        with self._lock:
            return total(cost for work, cost in self._costs.items() if work.purpose not in purposes)

    def memories_compared(self) -> set[str]:
        """Those that have asked for episodes in a comparison."""
        return {work.memory for work in self._works if work.purpose == COMPARISON and work.memory}

    def charges(self, parts: Mapping[str, Collection[str]]) -> dict[str, Cost]:
        """What each part, a set of purposes, has read or played. An episode is charged to the first that used it."""
        users = defaultdict[str, set[str]](set)  # by key, the purposes that proposed it
        for _, row in self._files.all_rows():
            if row["row"] == PROPOSALS:
                for proposal in row["proposals"]:
                    users[proposal["episode"]].add(row["purpose"])
        charged = dict.fromkeys(parts, Cost())
        for _, row in self._files.all_rows():
            purposes = {row["purpose"], *users.get(row.get("key", ""), ())}
            part = next((part for part in parts if purposes.intersection(parts[part])), None)
            if part and row["row"] in (EPISODE, UNRECORDED):
                charged[part] = total([charged[part], _cost_of(row)])
        return charged

    def _append(self, rows: list[tuple[Record, Record | None]]) -> None:
        with self._lock:
            for place, (row, _) in zip(self._files.append(rows), rows, strict=True):
                self._index(place, row)

    def _index(self, place: Place, row: Record) -> None:
        work = _work_of(row)
        self._works.add(work)
        if row["row"] == PROPOSALS:
            self._index_proposals(place, row)
            return
        if row["row"] == CLOSED:
            self._closed_batch_ids.add(row["batch"])
            return
        cost = _cost_of(row)
        self._costs[work] = total([self._costs[work], cost])
        self._row_count += cost.episodes
        if row["row"] != EPISODE:
            return
        self._borrowed_count += row["borrowed"]
        if row["hint"]:
            self._hinted_cost = total([self._hinted_cost, cost])
        if row["outcome"] == "fault" or row["is_probe"]:
            self._extra_tries[row["key"]] += 1
        elif row["key"] not in self._settled:
            self._settled[row["key"]] = place
            if row["purpose"] == COLLECTION and row["split"] == "train":
                self._collected[row["task_id"]].append(place)

    def _index_proposals(self, place: Place, row: Record) -> None:
        """A batch counts once its last row is in. One that a kill cut short was never played."""
        if row["place"] == 0:
            self._unfinished_batches[place.writer] = []
        rows = self._unfinished_batches.setdefault(place.writer, [])
        rows.append((place, row))
        if len(rows) < row["batch_size"]:
            return
        del self._unfinished_batches[place.writer]
        self._batch_ids.add(row["batch"])
        work = _work_of(row)
        if row["guide_step"] is not None:
            self._guide_batches[work] = [place for place, _ in rows]
        for task_place, task_row in rows:
            if work.purpose in (TRAINING, SEARCH) and task_row["split"] == "train":
                self._trained_on[task_row["task_id"]].append((work, task_place))

    def _episode_row(self, place: Place, row: Record) -> EpisodeRow:
        load = partial(self._episode_at, place, {"trace": row["trace"], "key": row["key"]})
        return EpisodeRow(**{name: row[name] for name in ROW_FIELDS}, _load=load)

    def _episode_at(self, place: Place, row: Record) -> Episode:
        return replace(episode_of(self._files.trace(place, row)), key=row["key"])

    def _task_proposals_at(self, place: Place) -> TaskProposals:
        row = self._files.row(place)
        return task_proposals_of(row, self._files.trace(place, row))


def _work_of(row: Record) -> Work:
    return Work(row["purpose"], row["step"], row["memory"])


def _cost_of(row: Record) -> Cost:
    return Cost(row.get("episodes", 1), row["tokens"], row.get("estimated", False))
