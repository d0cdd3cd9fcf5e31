"""One game of Crafter. Its public interface is not repeatable, so this module, and no other, reaches inside."""

from copy import deepcopy
from functools import lru_cache
from typing import Any

import crafter
from PIL import Image

from mempi.utils.images import image_bytes

FRAME_PIXELS = 144  # nine tiles of 16, the size of the textures
REMEMBERED_WORLDS = 64
VITALS = ("health", "food", "drink", "energy")
STATIONS = ("table", "furnace")

Cell = tuple[int, int]


class Game(crafter.Env):
    """Crafter, in which the same seed and actions always give the same game."""

    def act(self, action: str) -> None:
        """Takes one of Crafter's own actions, such as `move_left` or `do`."""
        self.step(self.action_names.index(action))

    @property
    def player(self) -> Any:
        """Crafter's player, with its `inventory`, `achievements` and `facing`."""
        return self._player

    @property
    def position(self) -> Cell:
        """Where the player stands."""
        return int(self._player.pos[0]), int(self._player.pos[1])

    @property
    def holdings(self) -> dict[str, int]:
        """The items in the inventory, and the stations that stand in the world."""
        items = {name: count for name, count in self._player.inventory.items() if name not in VITALS}
        return items | {name: int(self._world.count(name)) for name in STATIONS}

    def at(self, cell: Cell) -> str:
        """The creature or plant on a cell, or else its material. Empty beyond the edge."""
        material, occupant = self._world[cell]
        if occupant is None or occupant is self._player:
            return material or ""
        return type(occupant).__name__.lower()

    def frame(self) -> bytes:
        """What the player sees, as a PNG."""
        state = self._world.random.get_state()  # the noise of the night is drawn from the game's own generator
        pixels = self.render((FRAME_PIXELS, FRAME_PIXELS))
        self._world.random.set_state(state)
        return image_bytes(Image.fromarray(pixels))

    def _obs(self) -> None:
        """Drawing is most of a step's time, and only the frame at the end of a skill is shown."""

    def _balance_chunk(self, chunk: Any, objects: Any) -> None:
        # Crafter picks the creature to remove from a set, whose order follows memory addresses.
        super()._balance_chunk(chunk, sorted(objects, key=lambda each: tuple(each.pos)))


def new_game(seed: int, size: int) -> Game:
    """The start of the game with that seed, on a square map."""
    start = _generated(seed, size)
    return deepcopy(start, {id(start._textures): start._textures})


@lru_cache(REMEMBERED_WORLDS)
def _generated(seed: int, size: int) -> Game:
    game = Game(area=(size, size), seed=seed)
    game.reset()
    return game
