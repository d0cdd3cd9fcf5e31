"""Carries out a skill with Crafter's own actions. It finds its way on the whole map, and fights what attacks it."""

from collections.abc import Callable, Iterator
from functools import cache
from heapq import heappop, heappush
from itertools import islice, product

from crafter import constants

from mempi_envs.crafter.game import Cell, Game
from mempi_envs.crafter.recipes import SKILLS, in_words, lacking

MAX_ACTIONS = 150  # of one skill
DIGGING_COST = 4  # in steps, so that a short detour is preferred
MOVES = {(-1, 0): "move_left", (1, 0): "move_right", (0, -1): "move_up", (0, 1): "move_down"}
MONSTERS = ("zombie", "skeleton")
FACED = {"wood": "tree", "sapling": "grass", "drink": "water"}  # where that is not the thing's own name

Arrived = Callable[[Cell, Cell], bool]  # given the cell stood on, and the one faced


def perform(game: Game, name: str) -> str | None:
    """Runs the skill, and returns why it failed, or None."""
    skill = SKILLS[name]
    if missing := lacking(name, game.holdings):
        return f"it needs {in_words(missing)}"
    earned = game.player.achievements
    before = earned[skill.achievement]
    for action in islice(_actions(game, skill.achievement), MAX_ACTIONS):
        game.act(action)
        if game.player.health <= 0 or earned[skill.achievement] >= before + skill.times:
            break
    if earned[skill.achievement] > before:
        return None
    return "there was no way to do it" if game.player.health > 0 else "you died"


def _actions(game: Game, achievement: str) -> Iterator[str]:
    """Goes on until the caller stops, or there is nowhere to do it."""
    verb, _, thing = achievement.partition("_")
    while True:
        if attacker := _attacker(game):
            yield "do" if attacker == game.player.facing else MOVES[attacker]
        elif verb == "wake":
            yield "sleep"  # which only passes the time until the player is tired
        elif (route := _route(game, _destination(game, verb, thing))) is None:
            return
        elif route:
            yield from _follow(game, route)
        else:
            yield achievement if verb in ("place", "make") else "do"


def _attacker(game: Game) -> Cell | None:
    """The direction of a monster beside the player, the one that it faces first."""
    directions = (game.player.facing, *MOVES)
    return next((way for way in directions if game.at(_moved(game.position, way)) in MONSTERS), None)


def _destination(game: Game, verb: str, thing: str) -> Arrived:
    at = cache(game.at)

    def beside(cell: Cell) -> set[str]:
        return {at(_moved(cell, way)) for way in product((-1, 0, 1), (-1, 0, 1))}

    if verb == "make":
        return lambda stood, _: beside(stood).issuperset(constants.make[thing]["nearby"])
    if verb == "place":
        ground = set(constants.place[thing]["where"]) & set(constants.walkable)
        by_table = thing == "furnace" and game.holdings["table"]  # iron tools need both within reach
        return lambda stood, faced: at(faced) in ground and (not by_table or "table" in beside(stood))
    return lambda _, faced: at(faced) == FACED.get(thing, thing)


def _route(game: Game, arrived: Arrived) -> list[Cell] | None:
    """The directions of the cheapest way there, by Dijkstra's algorithm. None if there is no way."""
    at = cache(game.at)
    costs = dict.fromkeys(constants.walkable, 1)
    for material, rule in constants.collect.items():
        has_tool = all(game.player.inventory[tool] for tool in rule["require"])
        if has_tool and rule["leaves"] != material:
            costs[material] = DIGGING_COST
    if arrived(game.position, _moved(game.position, game.player.facing)):
        return []
    frontier: list[tuple[int, Cell, list[Cell]]] = [(0, game.position, [])]
    reached = {game.position}
    while frontier:
        cost, cell, route = heappop(frontier)
        for way in MOVES:
            ahead = _moved(cell, way)
            # A move towards an obstacle only turns the player, but lava is walked into.
            if at(ahead) not in (*constants.walkable, "lava") and arrived(cell, ahead):
                return [*route, way]
            if at(ahead) in constants.walkable and arrived(ahead, _moved(ahead, way)):
                return [*route, way]
            if at(ahead) in costs and ahead not in reached:
                reached.add(ahead)
                heappush(frontier, (cost + costs[at(ahead)], ahead, [*route, way]))
    return None


def _follow(game: Game, route: list[Cell]) -> Iterator[str]:
    """Half of the route, as creatures move meanwhile. It digs through what is in the way."""
    if len(route) == 1:  # a turn, or a last step
        yield MOVES[route[0]]
        return
    for way in route[: len(route) // 2]:
        ahead = _moved(game.position, way)
        if game.at(ahead) not in constants.walkable and game.player.facing != way:
            yield MOVES[way]
        if game.position != ahead and game.at(ahead) not in constants.walkable:
            yield "do"
        if game.position != ahead:
            yield MOVES[way]
        if game.position != ahead or _attacker(game):
            return


def _moved(cell: Cell, way: Cell) -> Cell:
    return cell[0] + way[0], cell[1] + way[1]
