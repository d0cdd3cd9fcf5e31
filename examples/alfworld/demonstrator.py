"""A scripted ALFWorld player, whose games the agent learns from.

It sees only what the agent will see. It looks first where a hint says, and then where such objects usually are.
"""

import random
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field

from mempi_envs.text.alfworld import AlfworldEnv

TREATMENTS = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
LAMP = "desklamp"


class UsualPlaces:
    """How often one receptacle of a kind holds an object of a kind, counted in games' PDDL problems."""

    def __init__(self, problems: Iterable[str]) -> None:
        self._held = Counter[tuple[str, str]]()
        self._chances = Counter[tuple[str, str]]()
        for problem in problems:
            kinds = {name: kind.lower() for name, kind in re.findall(r"\(\w+Type (\S+) (\w+)Type\)", problem)}
            places = [kinds[name] for name in re.findall(r"\(receptacleType (\S+) \w+Type\)", problem)]
            placed = re.findall(r"\(inReceptacle ([^?\s]+) (\S+)\)", problem)
            held = {(kinds[item], place) for item, place in placed if item in kinds and place in kinds}
            self._held.update((item, kinds[place]) for item, place in held)
            self._chances.update((item, place) for item in {item for item, _ in held} for place in places)

    def search_order(self, item: str, places: Iterable[str]) -> list[str]:
        """Receptacles such as `shelf 2`, the likeliest kind first, and within a kind by their numbers."""

        def rank(place: str) -> tuple[float, str, int]:
            kind, number = place.split()
            return -self._held[item, kind] / (self._chances[item, kind] + 1), kind, int(number)

        return sorted(places, key=rank)


@dataclass
class Demonstration:
    """One game as text."""

    goal: str
    room: str
    steps: list[tuple[str, str]] = field(default_factory=list)  # each action, and what it showed
    won: bool = False
    hint: str | None = None


class Demonstrator:
    """Plays one game. `tips` are the receptacles that a hint names, one for each object that the task needs."""

    def __init__(self, env: AlfworldEnv, task_id: str, usual: UsualPlaces) -> None:
        self._env = env
        self._task_id = task_id
        self._usual = usual
        self._kind, self._item, _, self._target, _ = task_id.split("/")[1].lower().split("-")
        self._count = 2 if "two" in self._kind else 1

    def play(self, max_steps: int, tips: Iterable[str] = ()) -> Demonstration:
        """The game, up to its win or to `max_steps`."""
        goal, self._scene = self._env.begin(self._task_id)
        self.places = re.findall(r"\ba (\w+ \d+)", self._scene.text)
        self._here = ""
        self._seen: dict[str, str] = {}  # what each receptacle showed
        shown = Demonstration(goal, self._scene.text)
        for action in self._actions(list(tips)):
            self._scene = self._env.perform(action)
            shown.steps.append((action, self._scene.text))
            shown.won = self._scene.won
            if shown.won or len(shown.steps) == max_steps:
                break
        return shown

    def hint(self, tips: Iterable[str], rng: random.Random) -> str:
        """A plan that fetches from those receptacles. Nobody can know an object's number, so it is a guess."""
        plan = []
        for tip in tips:
            item = f"{self._item} {rng.randint(1, 3)}"
            plan.append(f"take {item} from {tip}")
            plan += [f"{verb} {item} with {tool} 1" for verb, tool in TREATMENTS.items() if verb in self._kind]
            plan.append(f"use {LAMP} 1" if self._target == LAMP else f"put {item} in/on {self._target} 1")
        return ", then ".join(plan).capitalize() + "."

    def _actions(self, tips: list[str]) -> Iterator[str]:
        for number in range(self._count):
            delivered_to = [f"{self._target} 1"] if number else []
            item = yield from self._find(self._item, tips[number : number + 1], delivered_to)
            if not item:
                return
            yield f"take {item} from {self._here}"
            self._seen[self._here] = self._seen[self._here].replace(f"a {item}", "")
            for verb, tool in TREATMENTS.items():
                if verb in self._kind:
                    yield from self._go(f"{tool} 1")
                    yield f"{verb} {item} with {tool} 1"
            if self._target == LAMP:
                lamp = yield from self._find(LAMP, [], [])
                yield f"use {lamp}"
            else:
                yield from self._look_into(f"{self._target} 1")
                yield f"put {item} in/on {self._target} 1"

    def _find(self, item: str, tips: list[str], avoided: list[str]) -> Generator[str, None, str | None]:
        """Goes to a receptacle that holds such an object, and returns the object's name."""
        pattern = re.compile(rf"\ba ({item} \d+)")
        remembered = [place for place, text in self._seen.items() if pattern.search(text)]
        unseen = [place for place in (*tips, *self._usual.search_order(item, self.places)) if place not in self._seen]
        for place in dict.fromkeys([*remembered, *unseen]):
            if place not in avoided:
                yield from self._look_into(place)
                if found := pattern.search(self._seen[place]):
                    return found[1]
        return None

    def _look_into(self, place: str) -> Iterator[str]:
        if place != self._here:
            yield from self._go(place)
            if f"open {place}" in self._scene.actions:
                yield f"open {place}"
            self._seen[place] = self._scene.text

    def _go(self, place: str) -> Iterator[str]:
        if place != self._here:
            self._here = place
            yield f"go to {place}"
