"""TextWorld's PDDL engine, as ALFWorld runs on it, without the work that it repeats.

As shipped it translates a game four times at each reset, and parses its grammar again for every sentence and command.
Those functions depend on their arguments alone, so their results are remembered.
"""

from functools import cache, lru_cache
from typing import Any

TRANSLATIONS = 64  # two for each game, of about a megabyte each
PARSES = 4096


def new_engine(policy_commands: bool = False) -> Any:
    """An engine that plays any game. With `policy_commands` it also plans, which may take many seconds."""
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    _remember_results()
    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True, policy_commands=policy_commands)))


@cache
def _remember_results() -> None:
    import fast_downward
    from textworld.envs.pddl import logic, textgen
    from textworld.logic import Rule

    fast_downward.pddl2sas = lru_cache(TRANSLATIONS)(fast_downward.pddl2sas)
    Rule.parse_conjunctive_query = lru_cache(PARSES)(Rule.parse_conjunctive_query)
    for parser in (logic._PARSER, textgen._PARSER):  # each caller makes objects of its own from the syntax tree
        parser.parse = lru_cache(PARSES)(parser.parse)
