"""A game of GEM (the package gem-llm), in the form that `env=gym` takes."""

from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from mempi.errors import require

PREFIX = "gem:"
WON = "Congratulations!"  # how every game says so; their rewards do not tell a win from a near miss


class GemGame:
    """`name` is GEM's own id. The rules become the goal, and the board, which GEM puts in `info`, joins the text."""

    def __init__(self, name: str, **options: Any) -> None:
        require(
            find_spec("gem"),
            "gem-llm conflicts with mempi's dependencies, and needs an interpreter of its own. "
            "In the mempi checkout, run `make gem`, and give env.python=.venv-gem/bin/python",
        )
        import gem

        games = [each for each in gem.envs.registration.ENV_REGISTRY if each.startswith("game:")]
        similar = ", ".join(PREFIX + each for each in get_close_matches(name, games, cutoff=0))
        require(name in games, f"env.id={PREFIX}{name} is not one of GEM's games; the nearest are {similar}")
        self._game = gem.make(name, **options)

    def reset(self, seed: int) -> tuple[dict[str, str], dict[str, Any]]:
        """Starts the game of that seed."""
        rules, info = self._game.reset(seed=seed)
        return {"goal": rules.strip(), "text": info.get("suffix", "")}, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Plays a move, which the game looks for in `\\boxed{}`."""
        result, reward, terminated, truncated, info = self._game.step(action)
        won = terminated and result.startswith(WON)
        text = result if terminated else f"{result.strip()}\n{info.get('suffix', '')}"
        return text, reward, terminated, truncated, {"success": won, "looks_solved": won}
