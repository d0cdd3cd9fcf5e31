"""Collects episodes by category, consolidates them, and lets the fast module act where it is confident."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from mempi.errors import TaskTooLongError, require
from mempi.memory.baseline_base import Baseline, success_rate
from mempi.memory.peam import trigger
from mempi.memory.peam.fast import FastModule
from mempi.memory.peam.frames import Frames
from mempi.memory.peam.mining import mine
from mempi.memory.peam.router import Router
from mempi.memory.peam.slow import WatchedSlowAgent
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import is_about, key_of
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Agent, Bank, Context, Episode, Guidance, Turn
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)

BATCH_SIZE = 8
USUAL_PLAYS = 4  # of a task, while the memory is fitted
STREAM_BATCH = 5  # tasks played side by side when fitting by the trigger
SHARED = "shared"


class Peam(Baseline):
    """Gives no hints: it wraps the agent (the slow one), and acts in its place where the fast module is confident.

    A task's category is its suite's `kind` when it is learned from, and the router's guess when it is played.
    With `sees_frames` the fast module also sees each turn's screenshot. With `hands_back`, a fast action that the
    environment reports as an error leaves the rest of the episode to the slow agent. With `fit_by_trigger`, fitting
    consolidates only when `trigger.due` says so.
    """

    deterministic = False

    def __init__(
        self,
        model: str,
        isolated: bool = True,
        rank: int = 32,
        dpo_weight: float = 1.0,
        beta: float = 0.1,
        min_confidence: float | Sequence[float] = 0.6,
        learning_rate: float = 1e-3,
        epochs: float = 6,
        max_prompt_tokens: int = 512,
        max_tokens: int = 32,
        embedding_model: str = EMBEDDING_MODEL,
        device: str = "auto",
        dtype: str = "auto",
        seed: int = 0,
        sees_frames: bool = False,
        hands_back: bool = False,
        fit_by_trigger: bool = False,
    ) -> None:
        super().__init__(min_confidence=min_confidence)
        self.limit("min_confidence", lambda value: 0 <= value <= 1, "from 0 to 1")
        require(
            min(rank, beta, learning_rate, epochs) > 0 and dpo_weight >= 0,
            "rank, beta, learning_rate and epochs must be above 0, and dpo_weight at least 0",
        )
        self.fast = FastModule(model, rank, max_prompt_tokens, max_tokens, (device, dtype), seed, sees_frames)
        self._frames = Frames()
        self._sees_frames = sees_frames
        self._hands_back = hands_back
        self._fit_by_trigger = fit_by_trigger
        self._isolated = isolated
        self._seed = seed
        self._loss = (beta, dpo_weight)
        self._epochs = epochs
        self._learning_rate = learning_rate
        self._embed = embedder(embedding_model)
        self._kind: Callable[[str], str] = lambda _: ""
        self.episodes: dict[str, list[Episode]] = defaultdict(list)
        self.taught: dict[str, set[str]] = {}
        self.probes: dict[str, list[float]] = {}
        self._failed: dict[str, list[bool]] = defaultdict(list)  # since the category was last consolidated
        self._router: Router | None = None
        self.triggered: list[str] = []  # the category of each consolidation that the trigger started
        self._steps = 0
        self._fast_steps = 0
        self._hand_backs = 0
        self._acted_last: set[str] = set()  # the ids of the episodes whose latest action was the fast module's
        self._handed_back: set[str] = set()
        self._retrying = False

    def attach(self, play: TrainingRollouts) -> None:
        """Takes the tasks' categories from `play`, and resets the step counts behind `measure`."""
        self._kind = play.kind
        self._steps = 0
        self._fast_steps = 0
        self._hand_backs = 0

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int:
        """An estimate, since neither the bank's hints for a task nor the categories are known beforehand."""
        plays = USUAL_PLAYS * (train_tasks + validation_tasks * attempts)
        return plays + self.episodes_to_search(validation_tasks, attempts)

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """One category after another. The slow agent gives the corrections, with the bank's hints."""
        self.attach(play)
        contexts = play.contexts("train")
        held_out = play.contexts("validation")
        for category in sorted({self._kind(context.task.id) for context in contexts}):
            own = [context for context in contexts if self._kind(context.task.id) == category]
            if self._fit_by_trigger:
                self._stream(category, own, bank, play.with_one_attempt())
            else:
                tries = [(context, hint) for context in own for hint in [None, *_hints(bank, context)]]
                self.episodes[category] += self._play_slowly(tries, play)
                self.consolidate(category)
            for met in self.taught:
                if tasks := [context for context in held_out if self._kind(context.task.id) == met]:
                    self.probes.setdefault(met, []).append(success_rate(play.on(self, tasks)))
        if self._fit_by_trigger and (left := sorted(self.episodes.keys() - self.taught.keys())):
            log.warning(
                "the trigger never fired for %s, which the slow agent keeps: that takes %d tasks, and a worthiness "
                "in the upper half",
                ", ".join(map(repr, left)),
                trigger.WINDOW,
            )
        self.search(play)

    def consolidate(self, category: str) -> None:
        """Trains the category's adapter on all its episodes so far, if any of them succeeded."""
        self._router = None
        self._failed[category] = []
        long = {episode.task.id for episode in self.episodes[category] if not self.fast.fits(episode.task.goal)}
        self.episodes[category] = [episode for episode in self.episodes[category] if episode.task.id not in long]
        self.tally.long_examples += len(long)
        if lessons := list(mine(self.episodes[category])):
            log.info(
                "consolidating %r: %d steps, %d with a mistake",
                category,
                len(lessons),
                sum(bool(x.mistake) for x in lessons),
            )
            settings = {"epochs": self._epochs, "learning_rate": self._learning_rate, "batch_size": BATCH_SIZE}
            self.fast.teach(self._adapter(category), lessons, self._frames.kept, *self._loss, **settings)
            self.taught[category] = {episode.task.id for episode in self.episodes[category] if episode.success}

    def observe_attempts(self, attempts: Sequence[Episode]) -> None:
        """Keeps the failed attempts before a success, which make preference pairs with it."""
        if attempts[-1].success:
            self.episodes[self._kind(attempts[-1].task.id)] += attempts[:-1]

    def observe(self, episode: Episode) -> None:
        """Keeps the episode, and consolidates its category if `trigger.due` says so."""
        category = self._kind(episode.task.id)
        self._router = None
        self.episodes[category].append(episode)
        self._failed[category].append(not episode.success)
        candidates = {name: self._candidate(name) for name, episodes in self.episodes.items() if episodes}
        if trigger.due(category, self._failed[category], candidates, category not in self.taught):
            self.triggered.append(category)
            self.consolidate(category)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """Always abstains, and notes whether this is a retry, which `act` leaves to the slow agent."""
        self._retrying = any(context.attempt for context in contexts)
        if not all(self.fast.fits(context.task.goal) for context in contexts):  # so that the comparison counts it
            raise TaskTooLongError("a task does not fit the fast module's prompt; raise memory.peam.max_prompt_tokens")
        return super().advise(contexts)

    def wrap(self, agent: Agent) -> "Peam":
        self._slow = agent
        return self

    def act(self, turns: Sequence[Turn]) -> list[str | Exception]:
        """The fast module's action where it is confident, and otherwise the slow agent's.

        The router's confidence times the action's probability must reach `min_confidence`.
        """
        routes = self.router.route([key_of(turn.task.goal, turn.start) for turn in turns])
        threshold = self.chosen["min_confidence"]
        actions: dict[int, str | Exception] = {}
        for turn in turns:
            self._begin_turn(turn)
        # A second attempt goes to the slow agent, which is where corrections come from.
        for category in () if self._retrying else self.taught:
            rows = [i for i, (name, confidence) in enumerate(routes) if name == category and confidence >= threshold]
            rows = [row for row in rows if self.fast.fits(turns[row].task.goal)]
            rows = [row for row in rows if turns[row].episode_id not in self._handed_back]
            for row, (action, probability) in zip(
                rows, self.fast.act(self._adapter(category), [turns[i] for i in rows]) if rows else (), strict=True
            ):
                if routes[row][1] * probability >= threshold:
                    actions[row] = action
                else:
                    self.tally.tokens += action.tokens
        self._steps = self._steps + len(turns)
        self._fast_steps = self._fast_steps + len(actions)
        self._acted_last |= {turns[row].episode_id for row in actions}
        slow = [row for row in range(len(turns)) if row not in actions]
        actions.update(zip(slow, self._slow.act([turns[row] for row in slow]) if slow else (), strict=True))
        return [actions[row] for row in range(len(turns))]

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        """The agent's hook: drops what was held for the episode, and keeps the frames of a success."""
        self._frames.end_episode(episode_id, episode)
        self._acted_last.discard(episode_id)
        self._handed_back.discard(episode_id)

    @property
    def router(self) -> Router:
        """The classifier of tasks into categories, fitted again on first use after the episodes change."""
        if not self._router:
            known = {(key_of(e.task.goal, e.observation), name) for name, each in self.episodes.items() for e in each}
            self._router = Router(self._embed, sorted(known))
        return self._router

    @property
    def retry_temperature(self) -> float:  # type: ignore[override]
        """Always 1: with no hint, only sampling can make a retry differ."""
        return 1.0

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> dict[str, float]:
        """The share of steps that the fast module took, and, where those options are on, hand-backs and firings."""
        measures = {"fast_share": self._fast_steps / max(self._steps, 1)}
        if self._hands_back:
            measures["hand_back_share"] = self._hand_backs / max(self._fast_steps, 1)
        if self._fit_by_trigger:
            measures["consolidations"] = len(self.triggered)
        return measures

    def write_state(self, folder: Path) -> Any:
        episodes = {name: list(map(episode_record, each)) for name, each in self.episodes.items()}
        taught = {name: sorted(tasks) for name, tasks in self.taught.items()}
        self._frames.save(folder, chain(*self.episodes.values()))
        state = {"episodes": episodes, "taught": taught, "probes": self.probes, "triggered": self.triggered}
        return {"adapters": self.fast.save(folder), "sees_frames": self._sees_frames, "failed": self._failed, **state}

    def read_state(self, folder: Path, state: Any) -> None:
        saw_frames = state["sees_frames"]
        require(saw_frames == self._sees_frames, f"{folder} was fitted with sees_frames={str(saw_frames).lower()}")
        self.fast.load(folder, state["adapters"])
        self.episodes = defaultdict(
            list, {name: list(map(episode_of, each)) for name, each in state["episodes"].items()}
        )
        self.taught = {name: set(tasks) for name, tasks in state["taught"].items()}
        self.probes = state["probes"]
        self.triggered = list(state["triggered"])
        self._failed = defaultdict(list, {name: list(each) for name, each in state["failed"].items()})
        if self._sees_frames:
            self._frames.load(folder, chain(*self.episodes.values()))
        require(
            all(self._adapter(name) in self.fast.weights for name in self.taught),
            f"{folder} has other adapters; fit the memory again",
        )
        self._router = None

    def open(self) -> object:
        return self.fast.guide

    def close(self) -> None:
        self.fast.close()

    def _stream(self, category: str, contexts: Sequence[Context], bank: Bank, play: TrainingRollouts) -> None:
        """Plays the tasks in a shuffled order, has those with a mistake corrected, and lets the trigger see each."""
        shuffled = sorted(contexts, key=lambda context: digest(self._seed, context.task.id))
        for first in range(0, len(shuffled), STREAM_BATCH):
            batch = shuffled[first : first + STREAM_BATCH]
            for context, episode in zip(batch, play.on(self, batch), strict=True):
                if episode.fault:
                    continue
                if not episode.success or any(step.error for step in episode.steps):
                    tries = [(context, hint) for hint in _hints(bank, context)]
                    self.episodes[category] += self._play_slowly(tries, play)
                self.observe(episode)

    def _play_slowly(self, tries: Sequence[tuple[Context, str | None]], play: TrainingRollouts) -> list[Episode]:
        """The slow agent's episode for each task with its hint, without the faults."""
        if not self._sees_frames:
            return [episode for episode in play.hinted(tries) if not episode.fault]
        once = play.with_one_attempt()
        episodes = [once.on(WatchedSlowAgent(hint, self._frames), [context])[0] for context, hint in tries]
        return [episode for episode in episodes if not episode.fault]

    def _begin_turn(self, turn: Turn) -> None:
        """Keeps the frame, and verifies the result of the last action if that was the fast module's."""
        if self._sees_frames:
            self._frames.see(turn)
        if self._hands_back and turn.episode_id in self._acted_last and turn.history[-1].error:
            self._handed_back.add(turn.episode_id)
            self._hand_backs += 1
        self._acted_last.discard(turn.episode_id)

    def _adapter(self, category: str) -> str:
        return f"of {category}" if self._isolated else SHARED

    def _candidate(self, category: str) -> trigger.Candidate:
        episodes = self.episodes[category]
        solved = {episode.task.id for episode in episodes if episode.success}
        # One unit for all categories: a slow agent may count no tokens, where the fast module does.
        in_tokens = all(episode.tokens for episode in chain(*self.episodes.values()))
        return trigger.Candidate(
            cost=fmean(episode.tokens if in_tokens else len(episode.steps) for episode in episodes),
            stability=len(solved) / len({episode.task.id for episode in episodes}),
            redundancy=len(solved & self.taught.get(category, set())) / max(len(solved), 1),
            risk=self.router.likeness(category, list(self.taught)),
        )


def _hints(bank: Bank, context: Context) -> list[str]:
    return [entry.hint for entry in bank if is_about(entry, context)]
