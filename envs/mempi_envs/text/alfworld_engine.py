"""TextWorld's PDDL engine, as ALFWorld runs on it, without the work that it repeats.

As shipped it translates a game four times at each reset, and parses its grammar again for every sentence and command.
Those functions depend on their arguments alone, so their results are remembered.
"""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mempi.errors import MempiError
from mempi.utils.files import atomic
from mempi.utils.seeding import digest

PARSES = 4096


def new_engine(cache_dir: Path, policy_commands: bool = False) -> Any:
    """An engine that plays any game. With `policy_commands` it also plans, which may take many seconds."""
    import fast_downward
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    _speed_up_grammar()
    # A process's engines share the latest folder. A file is named by what it translates, so any folder serves.
    fast_downward.pddl2sas = partial(_translate, cache_dir / f"alfworld-{version('fast-downward-textworld')}")
    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True, policy_commands=policy_commands)))


@contextmanager
def _translator_arguments() -> Iterator[None]:
    """The translator parses the command line when it is imported, and `pddl2sas` overwrites it."""
    own = sys.argv
    sys.argv = ["translate.py", "domain", "task"]
    try:
        yield
    finally:
        sys.argv = own


@_translator_arguments()
def _translate(folder: Path, domain: str, problem: str, verbose: bool = False, optimize: bool = False) -> Any:
    """Fast Downward's `pddl2sas`. Translating takes up to seconds, and parsing the task again takes milliseconds."""
    from fast_downward.interface import pddl2sas
    from fast_downward.translate import normalize
    from fast_downward.translate.pddl_parser import lisp_parser, parsing_functions

    path = folder / f"{digest(domain, problem, optimize)}.sas.gz"
    if not path.exists() or not path.stat().st_size:  # a power cut can leave an empty file
        task, sas = pddl2sas(domain, problem, verbose, optimize)
        with atomic(path) as draft:
            draft.write_bytes(gzip.compress(sas.encode(), compresslevel=1))
        return task, sas
    with redirect_stdout(io.StringIO()):  # it warns of every fact that a game states twice
        parsed = [lisp_parser.parse_nested_list(text.split("\n")) for text in (domain, problem)]
        task = parsing_functions.parse_task(*parsed)
        normalize.normalize(task)
    try:
        return task, gzip.decompress(path.read_bytes()).decode()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MempiError(f"{path} is damaged; delete it, and the game will be translated again") from error


@cache
def _speed_up_grammar() -> None:
    from textworld.envs.pddl import logic, textgen
    from textworld.logic import Rule

    textgen.copy_context = _copy_context
    Rule.parse_conjunctive_query = lru_cache(PARSES)(Rule.parse_conjunctive_query)
    for parser in (logic._PARSER, textgen._PARSER):  # each caller makes objects of its own from the syntax tree
        parser.parse = lru_cache(PARSES)(parser.parse)


def _copy_context(context: dict[str, Any]) -> dict[str, Any]:
    """The grammar adds to these two dicts and never changes their values, so it needs no deep copy of them."""
    return {**context, "variables": dict(context["variables"]), "mapping": dict(context["mapping"])}
