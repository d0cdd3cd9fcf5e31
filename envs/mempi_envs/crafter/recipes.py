"""The skills, what each needs, and the next one on the way to a goal. The planner needs nothing else of Crafter."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

Holdings = Mapping[str, int]  # the inventory, and the table and furnace that stand in the world


class Skill(NamedTuple):
    """A routine that an agent calls by name. It is done when it has earned its `achievement` `times` times."""

    achievement: str  # Crafter's own name
    kind: str
    goal: str  # of the task that asks for the achievement
    needs: Holdings = MappingProxyType({})  # in the order in which to get them
    times: int = 1


_WOOD_TOOL = {"table": 1, "wood": 1}
_STONE_TOOL = {"table": 1, "wood": 1, "stone": 1}
_IRON_TOOL = {"table": 1, "iron": 1, "coal": 1, "furnace": 1, "wood": 1}

SKILLS = {
    "chop trees": Skill("collect_wood", "collect", "Collect wood.", times=3),
    "find sapling": Skill("collect_sapling", "collect", "Collect a sapling."),
    "mine stone": Skill("collect_stone", "collect", "Collect stone.", {"wood_pickaxe": 1}, times=3),
    "mine coal": Skill("collect_coal", "collect", "Collect coal.", {"wood_pickaxe": 1}),
    "mine iron": Skill("collect_iron", "collect", "Collect iron.", {"stone_pickaxe": 1}),
    "mine diamond": Skill("collect_diamond", "collect", "Collect a diamond.", {"iron_pickaxe": 1}),
    "place table": Skill("place_table", "place", "Place a table.", {"wood": 2}),
    "place plant": Skill("place_plant", "place", "Place a plant.", {"sapling": 1}),
    "place stone": Skill("place_stone", "place", "Place a stone.", {"stone": 1}),
    "place furnace": Skill("place_furnace", "place", "Place a furnace.", {"stone": 4}),
    "make wood pickaxe": Skill("make_wood_pickaxe", "make", "Make a wood pickaxe.", _WOOD_TOOL),
    "make wood sword": Skill("make_wood_sword", "make", "Make a wood sword.", _WOOD_TOOL),
    "make stone pickaxe": Skill("make_stone_pickaxe", "make", "Make a stone pickaxe.", _STONE_TOOL),
    "make stone sword": Skill("make_stone_sword", "make", "Make a stone sword.", _STONE_TOOL),
    "make iron pickaxe": Skill("make_iron_pickaxe", "make", "Make an iron pickaxe.", _IRON_TOOL),
    "make iron sword": Skill("make_iron_sword", "make", "Make an iron sword.", _IRON_TOOL),
    "drink water": Skill("collect_drink", "survive", "Drink some water."),
    "hunt cow": Skill("eat_cow", "survive", "Eat a cow."),
    "sleep": Skill("wake_up", "survive", "Sleep until you wake up."),
    "fight zombie": Skill("defeat_zombie", "survive", "Defeat a zombie."),
    "fight skeleton": Skill("defeat_skeleton", "survive", "Defeat a skeleton."),
}
FOR_ACHIEVEMENT = {skill.achievement: name for name, skill in SKILLS.items()}
FOR_GOAL = {skill.goal: name for name, skill in SKILLS.items()}
_SOURCES = {
    achievement.partition("_")[2]: name for achievement, name in FOR_ACHIEVEMENT.items() if name != "place stone"
}

HOLDINGS_LABEL = "You have: "


def lacking(name: str, holdings: Holdings) -> dict[str, int]:
    """The needs of a skill that are not met."""
    return {thing: count for thing, count in SKILLS[name].needs.items() if holdings.get(thing, 0) < count}


def plan(name: str, holdings: Holdings) -> list[str]:
    """A chain of skills from one that can be called now to `name`. Each supplies something that the next lacks."""
    missing = next(iter(lacking(name, holdings)), None)
    if name == "fight skeleton" and not holdings.get("wood_pickaxe"):
        missing = "wood_pickaxe"  # they live in tunnels, which seldom open to the surface
    return [*plan(_SOURCES[missing], holdings), name] if missing else [name]


def in_words(holdings: Holdings) -> str:
    """Such as `2 wood, 1 stone pickaxe`."""
    return ", ".join(f"{count} {thing.replace('_', ' ')}" for thing, count in holdings.items() if count) or "nothing"


def read_holdings(observation: str) -> dict[str, int]:
    """The holdings that an observation states."""
    stated = observation.rpartition(HOLDINGS_LABEL)[2].partition(".")[0]
    parts = (each.partition(" ") for each in stated.split(", "))
    return {thing.replace(" ", "_"): int(count) for count, _, thing in parts if count.isdecimal()}
