"""TextWorldExpress's simulator, which runs in a JVM.

The package's own wrapper starts a JVM for each game in play, open to every local user, and draws its gold paths from
an unseeded generator. So this calls the simulator's classes directly.
"""

import json
import logging
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from mempi.errors import MempiError, UnavailableError, require, require_extra

T = TypeVar("T")

JAVA_OPTIONS = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
CALL_SECONDS = 60.0


class EngineError(Exception):
    """The JVM died or hung."""


class GameError(Exception):
    """The simulator raised, as it does for a seed from which it can lay out no game."""


@dataclass(frozen=True)
class State:
    """A game after a step. `score` is 1 for a win, and may fall below 0 for a loss."""

    text: str
    actions: tuple[str, ...]
    score: float
    won: bool
    lost: bool


def require_engine() -> None:
    """Names whichever of the extra and Java is missing."""
    require_extra("textworld-express", "textworld_express", "py4j")
    if not shutil.which("java"):
        raise UnavailableError(
            "TextWorldExpress needs Java, and there is no java on PATH. On Debian or Ubuntu, run: "
            "sudo apt install default-jre-headless"
        )


class Engine:
    """A JVM that plays any number of games of one kind at once. It ends with `close`, or with this process."""

    def __init__(self, game: str, params: Mapping[str, int]) -> None:
        from py4j import java_gateway
        from textworld_express.constants import BASEPATH, JAR_PATH

        logging.getLogger("py4j").setLevel(logging.CRITICAL)  # it logs a traceback with each error that it raises
        try:
            # Py4J listens on loopback. The token keeps out other local users, who could run any Java through it.
            port, token, self._process = java_gateway.launch_gateway(
                classpath=JAR_PATH,
                javaopts=JAVA_OPTIONS,
                cwd=BASEPATH,
                die_on_exit=True,
                enable_auth=True,
                return_proc=True,
            )
        except ValueError as error:  # it printed no port
            raise MempiError("Java did not start TextWorldExpress; check that `java -version` works") from error
        address = java_gateway.GatewayParameters(port=port, auth_token=token)
        self._client = java_gateway.GatewayClient(gateway_parameters=address)
        gateway = java_gateway.JavaGateway(gateway_parameters=address)
        gateway.set_gateway_client(self._client)
        self._java = gateway.jvm
        # Calls take turns on one thread, which leaves the caller's free to time them out and to hear Ctrl-C.
        self._thread = ThreadPoolExecutor(1, "mempi-jvm")
        try:
            self._generator = self.call(self._load, game, params)
        except BaseException:
            self.close()
            raise

    @property
    def is_running(self) -> bool:
        """False once the JVM has been closed, or has died."""
        return self._process.poll() is None

    def start(self, fold: str, seed: int) -> "Game":
        """The game of that fold and seed, at its start."""
        return self.call(lambda: Game(self, self._generator.mkGame(seed, fold)))

    def walk(self, fold: str, seed: int, walk_seed: int) -> list[str]:
        """A gold path from the game's own solver, which searches at random. It is empty if that search failed."""
        return self.call(self._walk, fold, seed, walk_seed)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a function that talks to the JVM. If no answer comes, the JVM is ended, as it may be stuck in a loop."""
        from py4j.protocol import Py4JError, Py4JJavaError

        if not self.is_running:
            raise EngineError("TextWorldExpress's JVM has died")
        try:
            return self._thread.submit(function, *arguments).result(CALL_SECONDS)
        except Py4JJavaError as error:
            raise GameError(error.java_exception.toString()) from None
        except (Py4JError, TimeoutError) as error:
            self.close()
            raise EngineError(f"TextWorldExpress's JVM died, or gave no answer in {CALL_SECONDS:g} s") from error

    def close(self) -> None:
        """Ends the JVM. It may be called twice."""
        self._client.is_connected = False  # or each Java object would connect again when it is garbage collected
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._thread.shutdown()
        self._client.close()

    def _load(self, game: str, params: Mapping[str, int]) -> Any:
        interface = self._java.textworldexpress.runtime.PythonInterface()
        refusal = interface.load(game, ",".join(f"{name}={value}" for name, value in params.items()))
        require(not refusal, f"env.params do not suit {game}: {refusal.strip()}")
        return interface.gameGenerator()

    def _walk(self, fold: str, seed: int, walk_seed: int) -> list[str]:
        game = self._generator.mkGame(seed, fold)
        name = game.getClass().getSimpleName().removesuffix("Game")
        solver = getattr(self._java.textworldexpress.goldagent, f"{name}GoldAgent")(game)
        found = solver.mkGoldPath(self._java.scala.util.Random(walk_seed))
        return list(found._2()) if found._1() else []


class Game:
    """One game in play, from `Engine.start`."""

    def __init__(self, engine: Engine, game: Any) -> None:
        self._engine = engine
        self._game = game
        self.state = _state(game.initalStep())  # the simulator's spelling
        self.goal = " ".join(game.getTaskDescription().split())

    def step(self, action: str) -> State:
        """Takes one of the state's `actions`."""
        self.state = self._engine.call(lambda: _state(self._game.step(action)))
        return self.state


def _state(result: Any) -> State:
    told = json.loads(result.toJSON())
    actions = tuple(sorted(set(told["validActions"])))
    lost = told["taskfailure"]
    return State(told["observation"].strip(), actions, told["score"], told["tasksuccess"] and not lost, lost)
