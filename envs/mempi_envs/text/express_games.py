"""Chooses TextWorldExpress's games from its folds: each can be won, and no two are the same."""

from collections.abc import Iterator, Mapping

from mempi.errors import require
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest
from mempi_envs.text.express_engine import Engine, GameError

SEEDS_PER_FOLD = 1000
# The benchmark's fold and first seed for each split. An earlier split here keeps a game that a later one also has.
FOLDS = {"test": ("test", 20_000), "validation": ("dev", 10_000), "train": ("train", 0)}
WALKS = 50  # as many as the benchmark itself tries
MAX_UNPLAYABLE_IN_A_ROW = 20
IDLE_ACTION = "look around"

Solutions = dict[str, list[str]]  # by task id, which is `<fold>/<seed>`


def choose_games(engine: Engine, counts: Mapping[str, int]) -> dict[str, Solutions]:
    """For each split, the first `counts[split]` different games of its fold, or as many as it has.

    Many seeds give the very same game, and some games ignore the fold. Two count as one if they show the same text
    all along the same gold path.
    """
    progress = Progress("generating games", sum(counts.values()))
    seen = set()
    chosen: dict[str, Solutions] = {split: {} for split in FOLDS}
    for split, (fold, first_seed) in FOLDS.items():
        for seed, solution, shown in _winnable_games(engine, fold, first_seed):
            if (key := digest(solution, shown)) not in seen:
                seen.add(key)
                chosen[split][f"{fold}/{seed}"] = solution
                progress.advance()
            if len(chosen[split]) == counts[split]:
                break
    return chosen


def _winnable_games(engine: Engine, fold: str, first_seed: int) -> Iterator[tuple[int, list[str], list[str]]]:
    unplayable = 0
    for seed in range(first_seed, first_seed + SEEDS_PER_FOLD):
        try:
            solution, shown = _solve(engine, fold, seed)
        except GameError as error:
            unplayable += 1
            require(
                unplayable < MAX_UNPLAYABLE_IN_A_ROW, f"TextWorldExpress makes no game with these env.params: {error}"
            )
        else:
            unplayable = 0
            yield seed, solution, shown


def _solve(engine: Engine, fold: str, seed: int) -> tuple[list[str], list[str]]:
    """Actions that win the game, and all that it shows on the way.

    A gold path is replayed, since it may hold actions that are not valid, and go on after the win.
    """
    for walk_seed in range(WALKS):  # the same for every game, so that equal games get equal paths
        path = engine.walk(fold, seed, walk_seed)
        game = engine.start(fold, seed)
        solution = []
        shown = [game.goal, game.state.text]
        for action in path:
            if action in game.state.actions and action != IDLE_ACTION:
                solution.append(action)
                shown.append(game.step(action).text)
                if game.state.won:
                    return solution, shown
    raise GameError("its own solver does not win")
