"""An agent that plays TextWorld Commonsense in a loop of its own, through llama.cpp's OpenAI-compatible server."""

import json
import re
from functools import cache

from openai import OpenAI
from textworld_express import TextWorldExpressEnv

GOAL = "Put the loose object in its usual place."
RULES = (
    "You play a text game. Take the object, open its place if that is closed, then put it there. Reply with a command."
)
MAX_STEPS = 4


@cache
def games() -> TextWorldExpressEnv:
    """One room with one object. It plays one game at a time."""
    env = TextWorldExpressEnv(envStepLimit=MAX_STEPS + 1)
    env.load("twc", "numLocations=1,includeDoors=0,numItemsToPutAway=1,limitInventorySize=0")
    return env


def start(fold: str, number: int) -> tuple[str, list[str]]:
    """The room, without its filler words, and the valid commands."""
    room, info = games().reset(seed=number, gameFold=fold)
    filler = r",? that has nothing on it|In \w+ part of the room | also"
    return re.sub(filler, "", room).replace("you see", "You see").strip(), info["validActions"]


def play(fold: str, number: int, advice: str | None, temperature: float, seed: int) -> tuple[bool, list[dict], int]:
    """Whether it won, the conversation, and the tokens used."""
    room, valid = start(fold, number)
    opening = f"{room}\n{GOAL}" + (f"\nHint: {advice}" if advice else "")
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": opening}]
    tokens = 0
    with OpenAI() as client:  # at OPENAI_BASE_URL
        for _ in range(MAX_STEPS):
            useful = sorted(each for each in valid if each.startswith(("take", "open", "put")))
            grammar = "root ::= " + " | ".join(map(json.dumps, useful))
            reply = client.chat.completions.create(
                model="agent", messages=messages, temperature=temperature, seed=seed, extra_body={"grammar": grammar}
            )
            tokens += reply.usage.total_tokens
            command = reply.choices[0].message.content
            seen, _, _, info = games().step(command)
            messages += [{"role": "assistant", "content": command}, {"role": "user", "content": seen.strip()}]
            valid = info["validActions"]
            if info["tasksuccess"]:
                break
    return info["tasksuccess"], messages, tokens
