"""What the ReAct agent is shown of its episode. Each prompt extends the last where it can, for servers' caches."""

from collections.abc import Mapping, Sequence
from threading import Lock

from mempi.types import Turn
from mempi.utils.lru_cache import LruCache
from mempi.utils.text import clipped

PAST_PAGE_CHARS = 200  # an earlier page's ids are stale, so only its first lines, with any error, are shown
KEPT_SHARE = 0.75  # of the budget, once it is full; dropping one step a turn would change the prompt's start each time
MAX_EPISODES = 4096

ListsByStep = Mapping[int, Sequence[str]]


class PastActionLists:
    """The admissible actions of each episode's turns so far, which a `Turn` has only for the present."""

    def __init__(self) -> None:
        # Bounded, since a memory that wraps the agent need not tell it when an episode ends.
        self._by_episode: LruCache[str, dict[int, Sequence[str]]] = LruCache(MAX_EPISODES)
        self._lock = Lock()

    def up_to(self, turn: Turn) -> ListsByStep:
        """Records the turn's list, and returns all of its episode's."""
        if not turn.episode_id:
            return {}
        with self._lock:
            lists = {**self._by_episode.get(turn.episode_id, {}), len(turn.history): turn.observation.actions}
            self._by_episode[turn.episode_id] = lists
        return lists

    def forget(self, episode_id: str) -> None:
        """Drops an episode's lists."""
        with self._lock:
            self._by_episode.pop(episode_id, None)


def shown_history(turn: Turn, budget: int, past_lists: ListsByStep) -> tuple[list[str], list[str]]:
    """The observations to show, ending with the present one, and the actions between them.

    Over `budget` characters, the earlier lists of admissible actions go first, and then the oldest steps.
    """
    family = turn.task.family
    actions = [step.action for step in turn.history]
    *earlier, _ = [turn.start, *(step.result for step in turn.history)]
    if family == "web":
        earlier = [clipped(text, PAST_PAGE_CHARS) for text in earlier]
    now = clipped(turn.observation.text, budget)
    now_with_list = _with_list(now, turn.observation.actions, family)

    with_lists = [_with_list(text, past_lists.get(step, ()), family) for step, text in enumerate(earlier)]
    if sum(map(len, [*with_lists, *actions, now])) <= budget:
        return [*with_lists, now_with_list], actions
    step_sizes = [len(text) + len(action) for text, action in zip(earlier, actions, strict=True)]
    first = _first_kept_step(step_sizes, len(now), budget)
    return [*earlier[first:], now_with_list], actions[first:]


def _with_list(observation: str, admissible: Sequence[str], family: str) -> str:
    if not admissible or family in ("web", "terminal"):  # those two list theirs for ranking only
        return observation
    return observation + "\n\nAdmissible actions:\n" + "\n".join(admissible)


def _first_kept_step(step_sizes: Sequence[int], now_size: int, budget: int) -> int:
    """Goes through the episode as it grew, so that the answer stays the same for several turns."""
    first = 0
    kept_size = 0
    for count, size in enumerate(step_sizes, start=1):
        kept_size += size
        latest_size = step_sizes[count] if count < len(step_sizes) else now_size
        if kept_size + latest_size > budget:
            while first < count and kept_size + latest_size > KEPT_SHARE * budget:
                kept_size -= step_sizes[first]
                first += 1
    return first
