"""The screenshots of successful episodes, which the fast module is trained on and an `Episode` does not keep."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from mempi.errors import require
from mempi.types import Episode, Step, Task, Turn
from mempi.utils.images import image_bytes
from mempi.utils.seeding import digest

FRAMES = "frames"


def frame_key(task: Task, start: str, history: Sequence[Step]) -> str:
    """Names a point in an episode."""
    return digest(task.id, start, [(step.action, step.result) for step in history])[:32]


class Frames:
    """Screenshots by `frame_key`."""

    def __init__(self) -> None:
        self.kept: dict[str, bytes] = {}
        self._in_play: dict[str, dict[str, bytes]] = defaultdict(dict)  # by episode id

    def see(self, turn: Turn) -> None:
        """Holds the turn's screenshot until its episode ends."""
        screenshot = turn.observation.screenshot or b""
        require(screenshot, f"PEAM's sees_frames needs screenshots, and the task {turn.task.id} shows none")
        self._in_play[turn.episode_id][frame_key(turn.task, turn.start, turn.history)] = screenshot

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        """Keeps the episode's screenshots if it succeeded."""
        seen = self._in_play.pop(episode_id, {})
        if episode.success:
            self.kept |= seen

    def save(self, folder: Path, episodes: Iterable[Episode]) -> None:
        """Writes those of the episodes into a folder that is itself being written atomically."""
        for key in _keys(episodes) & self.kept.keys():
            (folder / FRAMES).mkdir(exist_ok=True)
            (folder / FRAMES / f"{key}.png").write_bytes(self.kept[key])

    def load(self, folder: Path, episodes: Iterable[Episode]) -> None:
        """Reads what `save` wrote."""
        self.kept = {key: image_bytes(folder / FRAMES / f"{key}.png") for key in _keys(episodes)}


def _keys(episodes: Iterable[Episode]) -> set[str]:
    won = [episode for episode in episodes if episode.success]
    return {frame_key(each.task, each.observation, each.steps[:n]) for each in won for n in range(len(each.steps))}
