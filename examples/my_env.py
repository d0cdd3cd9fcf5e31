"""mempi-train env=gym env.id=my_env:Vending, from this folder."""

import string

import gymnasium

SLOTS = {"tea": "left", "soup": "right", "juice": "top", "water": "right"}
BUTTONS = ("press left", "press right", "press top")


class Vending(gymnasium.Env):
    """Unlabelled buttons. The seed picks the task."""

    def __init__(self) -> None:
        self.action_space = text = gymnasium.spaces.Text(200, min_length=0, charset=string.printable)
        self.observation_space = gymnasium.spaces.Dict(goal=text, text=text, actions=gymnasium.spaces.Sequence(text))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.drink = str(self.np_random.choice(list(SLOTS)))
        return self._observe("You stand at a vending machine."), {}

    def step(self, action: str) -> tuple[dict, float, bool, bool, dict]:
        won = action == f"press {SLOTS[self.drink]}"
        seen = self._observe(f"You {action} and get {self.drink}." if won else "You get something else.")
        return seen, float(won), True, False, {"success": won}

    def _observe(self, text: str) -> dict:
        return {"goal": f"Buy {self.drink}.", "text": text, "actions": BUTTONS}
