"""An OpenEnv server as a suite, played through OpenEnv's own client."""

import json
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.request import urlopen

from mempi.errors import MempiError, first_line, require, require_extra
from mempi.rollout.gym.step_result import outline
from mempi_envs.external import GymSuite

SCHEMA_SECONDS = 30
MAX_SCHEMA_BYTES = 2**22
CAPACITY_TRIES = 10  # a session that has just been closed may still hold its place
CAPACITY_PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Fields:
    """Where a server's observation has each part, as dotted paths such as `info.won`. None: it has none."""

    text: str | None = None  # None: all the fields that are not named here, a line each
    goal: str | None = None  # None: the first text
    actions: str | None = None
    success: str | None = None


class OpenEnvSuite(GymSuite):
    """The server at `url`. Its tasks are the seeds from 0 up to `tasks`, which its `reset` is given with `options`.

    The agent writes the value of `action_field`. By default that is the action's only required field, and where it has
    several, the agent writes a JSON object.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any] | None = None,
        action_field: str | None = None,
        text_field: str | None = None,
        goal_field: str | None = None,
        actions_field: str | None = None,
        success_field: str | None = None,
        success_reward: float | None = None,
        tasks: int = 100,
        max_steps: int = 50,
        deterministic: bool = False,
        allow_unseeded: bool = False,
    ) -> None:
        require_extra("openenv", "openenv")
        require(url.startswith(("http://", "https://")), f"env.url must start with http:// or https://, not {url!r}")
        require("seed" not in (options or {}), "env.options cannot hold a seed, as each task is one")
        self._url = url.rstrip("/")
        self._allow_unseeded = allow_unseeded
        fields = Fields(text_field, goal_field, actions_field, success_field)
        session = {"url": self._url, "options": dict(options or {}), "action_field": action_field, "fields": fields}
        super().__init__(f"{__name__}:Session", session, tasks, max_steps, deterministic, success_reward)
        self.name = "openenv"

    def check(self) -> None:
        """The server answers, and starts a task the same way twice."""
        try:
            with closing(self._make()) as session:
                first, second = (session.reset(seed=0)[0] for _ in range(2))
        except MempiError:
            raise
        except Exception as error:
            raise MempiError(f"cannot play the OpenEnv server at {self._url}: {first_line(error)}") from error
        require(
            first == second or self._allow_unseeded,
            f"{self._url} started the same seed in two ways, so hints would be compared on different tasks. If only a "
            "field such as an id differs, give env.text_field. To go on regardless, give env.allow_unseeded=true",
        )


class Session:
    """One WebSocket session, which is opened on first use and plays one episode after another."""

    def __init__(self, url: str, options: Mapping[str, Any], action_field: str | None, fields: Fields) -> None:
        self._url = url
        self._options = options
        self._action_field = action_field
        self._fields = fields
        self._client: Any = None

    def reset(self, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Starts the task of that seed."""
        observation = self._start(seed).observation
        shown = self._shown(observation)
        goal = _as_text(_field(observation, "goal", self._fields.goal)) if self._fields.goal else shown["text"]
        instructions = self._form.instructions
        if self._form.calls_tools:
            tools = self._client.step({"type": "list_tools"}).observation["tools"]
            instructions += f"\nThe tools are: {json.dumps(tools)}"
        return {**shown, "goal": f"{goal}\n{instructions}".strip()}, {}

    def step(self, action: str) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """An action that the server's schema refuses is the agent's mistake. Any other error is a fault."""
        payload = self._form.payload(action)
        try:
            result = None if payload is None else self._client.step(payload)
        except RuntimeError as error:
            if "(code: VALIDATION_ERROR)" not in str(error):
                raise
            result = None
        if result is None:
            refusal = f"That is not a valid action. {self._form.instructions}".strip()
            return {"text": refusal, "actions": self._actions}, 0.0, False, False, {"understood": False}
        info: dict[str, Any] = {"understood": True}
        if result.done and self._fields.success:
            info["success"] = _field(result.observation, "success", self._fields.success)
        reward = 0.0 if result.reward is None else result.reward
        return self._shown(result.observation), reward, result.done, False, info

    def close(self) -> None:
        """Gives the session's place on the server back."""
        client, self._client = self._client, None
        if client:
            with suppress(Exception):
                client.close()

    def _start(self, seed: int) -> Any:
        from openenv.core.generic_client import GenericEnvClient
        from websockets.exceptions import ConnectionClosed

        for _ in range(CAPACITY_TRIES):
            if not self._client:
                self._form = ActionForm(_action_schema(self._url), self._action_field)
                # env.timeout bounds each call.
                self._client = GenericEnvClient(self._url, message_timeout_s=None).sync()
            try:
                return self._client.reset(seed=seed, **self._options)
            except (ConnectionClosed, RuntimeError) as error:
                self.close()
                # A server closes a session that was idle for long, and one that it has no room for.
                if isinstance(error, RuntimeError) and "(code: CAPACITY_REACHED)" not in str(error):
                    raise
            time.sleep(CAPACITY_PAUSE_SECONDS)
        raise MempiError(
            f"{self._url} takes no further session. Give env.workers from 1 up to the server's max_concurrent_envs, "
            "which all ranks and runs share"
        )

    def _shown(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        fields = self._fields
        listed = _field(observation, "actions", fields.actions) if fields.actions else self._form.choices
        require(isinstance(listed, list | None), f"env.actions_field must name a list, not {outline(listed)}")
        self._actions = tuple(map(_as_text, listed or ()))
        if fields.text:
            return {"text": _as_text(_field(observation, "text", fields.text)), "actions": self._actions}
        hidden = ("metadata", fields.goal, fields.actions, fields.success)
        rest = {name: _as_text(value) for name, value in observation.items() if name not in hidden}
        lines = [text if len(rest) == 1 else f"{name}: {text}" for name, text in rest.items() if text]
        return {"text": "\n".join(lines), "actions": self._actions}


class ActionForm:
    """How an agent's text becomes an action of the server's JSON schema."""

    def __init__(self, schema: Mapping[str, Any], field: str | None) -> None:
        properties = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
        require(not field or field in properties, f"env.action_field={field} is none of: {', '.join(properties)}")
        self.calls_tools = not field and {"tool_name", "arguments"} <= set(properties)  # an MCP environment
        needed = schema.get("required") or list(properties)
        self._field = field or (needed[0] if len(needed) == 1 and not self.calls_tools else None)
        definitions = schema.get("$defs", {})
        wanted: Any = properties[self._field] if self._field else {"properties": properties, "required": needed}
        wanted = definitions.get(wanted.get("$ref", "").rpartition("/")[2], wanted)
        self._is_text = any(each.get("type") == "string" for each in wanted.get("anyOf", [wanted]))
        self.choices = wanted.get("enum")
        described = json.dumps({**wanted, "$defs": definitions} if definitions else wanted)
        self.instructions = "" if self._is_text else f"An action is one line of JSON, with this schema: {described}"

    def payload(self, action: str) -> dict[str, Any] | None:
        """What to send, or None if the text is not the JSON that is needed."""
        try:
            value = action if self._is_text else json.loads(action)
        except (RecursionError, ValueError):
            return None
        if self._field:
            return {self._field: value}
        return value if isinstance(value, dict) else None


def _action_schema(url: str) -> Mapping[str, Any]:
    try:
        with urlopen(f"{url}/schema", timeout=SCHEMA_SECONDS) as reply:
            return dict(json.loads(reply.read(MAX_SCHEMA_BYTES))["action"])
    except (HTTPException, KeyError, OSError, TypeError, ValueError) as error:
        raise ConnectionError(f"/schema gave no schema of an action ({first_line(error)})") from error


def _field(observation: Mapping[str, Any], part: str, path: str) -> Any:
    value: Any = observation
    for name in path.split("."):
        require(
            isinstance(value, Mapping) and name in value,
            f"env.{part}_field={path} is not in the server's observation: there it has {outline(value)}",
        )
        value = value[name]
    return value


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
