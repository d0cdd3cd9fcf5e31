"""Endpoints against mocks that follow the services' documentation and source. No real service is called."""

import json
from dataclasses import replace
from threading import Barrier, Event

import pytest
from endpoints import called, refused, said
from helpers import DOORS, evaluated

from mempi import Episode, MempiError, Observation, Step, Task, Turn
from mempi.agents.react import ReactAgent
from mempi.errors import SpendingCapError
from mempi.llm import rate_limiter
from mempi.llm.connection import EndpointError, PromptRefusedError, PromptTooLongError
from mempi.llm.endpoint import Endpoint
from mempi.llm.slots import REPLIES_TO_WIDEN, Slots
from mempi.memory.lessons.memory import MemoryTool
from mempi.utils.spending import SpendingMeter

TURN = Turn(Task("t", "Find the lamp."), "A room.", (), Observation("A room.", ("look", "go north")), "Try north.")
HELLO = [{"role": "user", "content": "Hello."}]


def agent(endpoint, **options):
    return ReactAgent(model="m", base_url=endpoint.url, **{"backoff_seconds": 0, "retries": 0, **options})


def completion(message, **fields):
    ending = "tool_calls" if "tool_calls" in message else "stop"
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": ending}], **fields}), {}


def after_steps(count):
    history = tuple(Step(f"step {number}", "a b c d e " * 10) for number in range(count))
    return replace(TURN, history=history)


class Ollama:
    """Keeps the system message and the newest messages that fit, and half a context of a prompt that is still over.

    A word is a token. It goes north only if it has seen the task and the hint.
    """

    def __init__(self, context, fingerprint="fp_ollama"):
        self.context = context
        self.fingerprint = fingerprint

    def __call__(self, body):
        system, *others = [["<turn>", *message["content"].split()] for message in body["messages"]]
        while len(others) > 1 and len(system) + sum(map(len, others)) > self.context:
            others.pop(0)
        tokens = [token for message in (system, *others) for token in message]
        if len(tokens) > self.context:
            tokens = tokens[-(self.context // 2) :]
        action = "go north" if "lamp. Hint: Try north." in " ".join(tokens) else "look"
        usage = {"prompt_tokens": len(tokens), "completion_tokens": 3}
        return completion({"content": f"Action: {action}"}, usage=usage, system_fingerprint=self.fingerprint)


def test_no_reply_is_played_for_which_ollama_dropped_the_task(endpoint, caplog):
    endpoint.answer = Ollama(context=400)
    player = agent(endpoint, input_price=1, concurrency=1)
    long_start = replace(TURN, start="x " * 500, observation=Observation("x " * 500, ("look", "go north")))
    actions = player.act([*map(after_steps, range(10)), long_start])
    assert actions == ["go north"] * 11
    assert "OLLAMA_CONTEXT_LENGTH" in caplog.text
    assert sum(action.cost for action in actions) == pytest.approx(player.endpoint.meter.spent["cost"])


def test_a_task_that_ollama_can_never_fit_is_a_fault(endpoint):
    endpoint.answer = Ollama(context=400)
    (fault,) = agent(endpoint).act([replace(TURN, task=Task("t", "word " * 500))])
    assert isinstance(fault, PromptTooLongError)


def test_a_prompt_that_is_known_to_fit_ollama_is_sent_once(endpoint):
    endpoint.answer = Ollama(context=4096)
    assert agent(endpoint, concurrency=1).act([after_steps(30), after_steps(2)]) == ["go north"] * 2
    assert [body["max_tokens"] for body in endpoint.requests] == [512, 16, 512]


def test_truncation_is_noticed_behind_a_gateway(endpoint):
    endpoint.answer = Ollama(context=2048, fingerprint=None)
    assert agent(endpoint).act([after_steps(200)]) == ["go north"]


def test_openrouter_s_budget_in_flight_is_waited_for(endpoint, monkeypatch):
    pauses = []
    monkeypatch.setattr(rate_limiter.RateLimiter, "pause", lambda _, seconds: pauses.append(seconds))
    in_flight = {"error": {"code": 402, "metadata": {"limit_source": "openrouter_in_flight_budget"}}}
    endpoint.script = [(402, json.dumps(in_flight), {"Retry-After": "120"}), (200, json.dumps(in_flight), {})]
    assert agent(endpoint, retries=2).act([TURN]) == ["look"]
    assert pauses == [120, 0]

    empty = {"error": {"code": 402, "metadata": {"limit_source": "openrouter_credits"}}}
    endpoint.script = [(402, json.dumps(empty), {})]
    with pytest.raises(SpendingCapError, match="out of credit"):
        agent(endpoint, retries=2).act([TURN])


def test_llama_cpp_s_full_cache_gets_the_same_prompt_with_fewer_at_once(endpoint):
    first_four = Barrier(4, timeout=20)

    def answer(_):
        if len(endpoint.requests) > 4:
            return said("Action: look")
        first_four.wait()
        return refused(500, "Context size has been exceeded.")

    endpoint.answer = answer
    player = agent(endpoint, concurrency=4)
    assert player.act([after_steps(5)] * 4) == ["look"] * 4
    assert endpoint.requests == endpoint.requests[:1] * 8

    endpoint.answer = lambda _: refused(500, "Context size has been exceeded.")
    (fault,) = player.act([after_steps(5)])
    assert isinstance(fault, EndpointError)
    assert endpoint.requests == endpoint.requests[:1] * 10  # with two allowed at once, and then alone


def test_slots_halve_once_for_one_crowd_and_widen_again():
    slots = Slots(8)
    assert [slots.narrow(8), slots.narrow(8)] == [True, False]
    for _ in range(REPLIES_TO_WIDEN):
        slots.count_reply()
    with slots.taken() as allowed:
        assert allowed == 5


@pytest.mark.parametrize(
    ("usage", "written_to_cache"),
    [
        ({"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 800, "cache_write_tokens": 100}}, 100),
        ({"prompt_tokens": 1000, "prompt_cache_hit_tokens": 800, "prompt_tokens_details": None}, 0),
        ({"prompt_tokens": 1000, "cache_read_input_tokens": 800, "cache_creation_input_tokens": 100}, 100),
        ({"prompt_tokens": 100, "cache_read_input_tokens": 800, "cache_creation_input_tokens": 100}, 100),
    ],
    ids=["openai", "deepseek", "litellm", "beside the prompt"],
)
def test_a_cache_s_tokens_have_their_own_prices(endpoint, usage, written_to_cache):
    usage = {**usage, "completion_tokens": 10, "total_tokens": 1010}
    endpoint.answer = lambda _: completion({"content": "Action: look"}, usage=usage)
    player = agent(endpoint, input_price=2e6, output_price=8e6, cached_input_price=2e5)
    (action,) = player.act([TURN])
    cost = (200 - written_to_cache) * 2 + 800 * 0.2 + written_to_cache * 2.5 + 10 * 8
    assert (action.tokens, action.cost) == (1010, pytest.approx(cost))
    tokens = {"input_tokens": 1000, "output_tokens": 10, "cached_tokens": 800, "cache_write_tokens": written_to_cache}
    assert player.endpoint.meter.spent == {"requests": 1, "cost": action.cost, **tokens}


def test_requests_that_time_out_count_towards_the_cap(endpoint):
    test_is_over = Event()
    endpoint.answer = lambda _: test_is_over.wait(20) * () or said("Late.")
    meter = SpendingMeter(max_cost=15)
    model = Endpoint("m", endpoint.url, timeout=0.2, backoff_seconds=0, output_price=1e6, meter=meter)
    try:
        with pytest.raises(SpendingCapError):
            model.reply(HELLO, 10, 0.0, 0)
    finally:
        test_is_over.set()
    assert (meter.spent["requests"], meter.spent["cost"]) == (2, 20)


@pytest.mark.parametrize(
    "refusal",
    [
        refused(400, "Conversation roles must alternate user/assistant/user/assistant/..."),
        refused(500, "System role not supported"),
        refused(400, "Developer instruction is not enabled for models/gemma"),
        refused(400, "Unsupported value: 'messages[0].role' does not support 'system' with this model."),
    ],
    ids=["vllm", "llama.cpp", "google", "openai"],
)
def test_a_refused_system_message_opens_the_first_user_message(endpoint, refusal):
    endpoint.answer = lambda body: refusal if body["messages"][0]["role"] == "system" else said("Action: look")
    assert agent(endpoint, concurrency=1).act([TURN, after_steps(1)]) == ["look"] * 2
    (system, user), (merged,), later = (body["messages"] for body in endpoint.requests)
    assert merged == {"role": "user", "content": f"{system['content']}\n\n{user['content']}"}
    assert [message["role"] for message in later] == ["user", "assistant", "user"]


def test_a_flagged_prompt_costs_only_its_own_turn(endpoint):
    flagged = refused(403, "some/model requires moderation on its provider. Your input was flagged for harassment")
    endpoint.script = [flagged, said("Action: look"), (403, "<html>Stopped by the firewall</html>", {})]
    first, second, third, fourth = agent(endpoint, concurrency=1).act([TURN] * 4)
    assert [type(first), second, type(third), fourth] == [PromptRefusedError, "look"] * 2

    endpoint.script = [refused(403, "Forbidden")]
    with pytest.raises(MempiError, match="check the key"):
        agent(endpoint).act([TURN])


@pytest.mark.parametrize(
    ("family", "name", "arguments", "action"),
    [
        ("text", "act", {"action": "go north"}, "go north"),
        ("text", "go", {"direction": "north"}, "go north"),
        ("terminal", "container.exec", {"cmd": ["bash", "-lc", "ls *"], "timeout": 9}, "bash -lc 'ls *'"),
        ("database", "run", {"query": "SELECT 1\nFROM t"}, "SELECT 1\nFROM t"),
    ],
)
def test_a_tool_call_that_nobody_offered_is_played_and_not_its_thought(endpoint, family, name, arguments, action):
    call = {"id": "c", "function": {"name": name, "arguments": json.dumps(arguments)}}
    endpoint.script = [completion({"content": None, "reasoning": "First I look.", "tool_calls": [call]})]
    assert agent(endpoint).act([replace(TURN, task=Task("t", "g", family))]) == [action]


@pytest.mark.parametrize("family", ["text", "web", "math"])
def test_a_tool_call_that_is_no_plain_action_is_asked_again_and_never_scored(endpoint, family):
    turn = replace(TURN, task=Task("t", "g", family))
    unclear = called("browser", {"action": "open", "id": 3})
    endpoint.script = [unclear, said("look"), unclear, unclear, unclear]
    action, fault = agent(endpoint, concurrency=1).act([turn, turn])
    assert action == "look"
    assert "You have no tools" in endpoint.requests[1]["messages"][-1]["content"]
    assert isinstance(fault, EndpointError)


def test_a_reply_that_lost_its_tool_call_is_asked_again(endpoint):
    choice = {"message": {"content": None, "reasoning": "I could go north."}, "finish_reason": "tool_calls"}
    endpoint.script = [(200, json.dumps({"choices": [choice]}), {})]
    assert agent(endpoint, retries=1).act([TURN]) == ["look"]


def lessons_after_a_failure(endpoint, **options):
    memory = MemoryTool(Endpoint("m", endpoint.url, **options), from_bank=False)
    memory.observe(Episode(Task("t", "Write an advert.", "writing"), "", (), "failure", 0.0, feedback="No price."))
    return memory.files.names()


WRITE = {"name": "write_file", "arguments": json.dumps({"path": "adverts.md", "content": "Name the price."})}


@pytest.mark.parametrize("extra_body", [{}, {"reasoning_effort": "high"}])
def test_lessons_are_learnt_where_tools_need_reasoning_off(endpoint, extra_body):
    def answer(body):
        if body.get("reasoning_effort") != "none":
            return refused(400, "Function tools with reasoning_effort are not supported for m in /v1/chat/completions.")
        return said("done") if body["messages"][-1]["role"] == "tool" else called(**WRITE)

    endpoint.answer = answer
    assert lessons_after_a_failure(endpoint, extra_body=extra_body) == ["adverts.md"]
    assert len(endpoint.requests) == 3


def test_reasoning_stays_on_for_requests_without_tools(endpoint):
    endpoint.script = [refused(400, "Function tools with reasoning_effort are not supported")]
    model = Endpoint("m", endpoint.url)
    model.reply(HELLO, 9, 0.0, 0, tools=[{"type": "function", "function": {"name": "ls"}}])
    model.reply(HELLO, 9, 0.0, 0)
    assert [body.get("reasoning_effort") for body in endpoint.requests] == [None, "none", None]


@pytest.mark.parametrize(
    ("on_call", "on_message"),
    [
        ({"extra_content": {"google": {"thought_signature": "c2ln"}}}, {}),
        ({}, {"reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln"}]}),
        ({}, {"reasoning_content": "I should list the files."}),
    ],
    ids=["gemini", "openrouter", "deepseek"],
)
def test_lessons_are_learnt_where_a_thought_must_be_sent_back(endpoint, on_call, on_message):
    call = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": "{}"}, **on_call}
    listing = {"role": "assistant", "content": "", "tool_calls": [call], **on_message}

    def answer(body):
        if body["messages"][2] != listing:
            return refused(400, "Function call is missing a thought_signature in functionCall parts.")
        return called(**WRITE) if len(body["messages"]) == 4 else said("done")

    endpoint.script = [completion(listing)]
    endpoint.answer = answer
    assert lessons_after_a_failure(endpoint) == ["adverts.md"]


@pytest.mark.parametrize(
    "refusal", [refused(400, "m does not support tools"), refused(404, "No endpoints found that support tool use.")]
)
def test_a_baseline_whose_every_request_is_refused_gets_no_score(endpoint, refusal):
    endpoint.answer = lambda body: refusal if "tools" in body else said("Action: look")
    options = ["memories=[none,memory_tool]", "memory.memory_tool.from_bank=false", "compare.online=[memory_tool]"]
    results = evaluated(*DOORS[:3], *endpoint.options, *options)
    assert [row["memory"] for row in results["results"]] == ["none"]
    assert "refused all" in results["failed"]["memory_tool"]
