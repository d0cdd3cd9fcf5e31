"""Messages are read by their shape, in logs, in a rollout's result and in the proxy."""

import json

import pytest
from logged import HARP, assistant, call, chat, hints, played, read, result, user

from mempi import MempiError, RolloutResult, Task
from mempi.formats.messages import find_request
from mempi.formats.messages.react import without_thinking
from mempi.llm.replies import THINKING_TAGS
from mempi.rollout.own_loop.results import episode_from
from mempi.rollout.own_loop.task_list import TaskList
from mempi.serving.apis import readable_messages

ASK, CALL, RESULT, DONE = chat()


def dumped(name, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", name], "kwargs": fields}


def with_parts(*parts):
    return [ASK, assistant(list(parts)), RESULT, DONE]


SHAPES = {
    "choices": [ASK, {"index": 0, "finish_reason": "tool_calls", "message": CALL}, RESULT, {"message": DONE}],
    "strings": list(map(json.dumps, chat())),
    "calls as strings": [ASK, {**CALL, "tool_calls": list(map(json.dumps, CALL["tool_calls"]))}, RESULT, DONE],
    "langchain dumps": [
        dumped("HumanMessage", content=ASK["content"]),
        dumped("AIMessage", content="", tool_calls=[{"name": "tune", "args": {}, "id": "c1"}]),
        dumped("ToolMessage", content="in tune", tool_call_id="c1"),
        dumped("AIMessageChunk", content="Done."),
    ],
    "additional_kwargs": [
        ASK,
        {"type": "ai", "content": "", "tool_calls": [], "additional_kwargs": {"tool_calls": CALL["tool_calls"]}},
        RESULT,
        DONE,
    ],
    "camel case": with_parts({"type": "toolCall", "id": "c1", "name": "tune", "arguments": {}}),
    "a call of a new type": with_parts({"type": "deed", "id": "c1", "name": "tune", "input": {}}),
    "parts as a string": [ASK, assistant('[{"type": "tool_use", "name": "tune", "input": {}}]'), RESULT, DONE],
    "a part with its result": [
        ASK,
        assistant([{"type": "tool-tune", "toolCallId": "c1", "input": {}, "output": "in tune"}]),
        DONE,
    ],
    "events": [
        {"id": 0, "source": "user", "message": ASK["content"], "action": "message", "args": {"wait": False}},
        {"id": 1, "source": "agent", "message": "Tuning", "action": "tune", "args": {}},
        {"id": 2, "source": "agent", "message": "Tuned", "observation": "tune", "content": "in tune"},
        {"id": 3, "source": "agent", "message": "Done.", "action": "message", "args": {"wait": False}},
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_the_same_conversation_everywhere(shape):
    messages = SHAPES[shape]
    assert played(read({"messages": messages})) == [HARP]
    episode = episode_from(RolloutResult(1, messages=messages), Task("t", HARP[0]), None, None)
    assert [(step.action, step.result) for step in episode.steps] == HARP[1]
    assert find_request(readable_messages(messages)).text == HARP[0]


@pytest.mark.parametrize(
    ("reply", "hint"),
    [
        ('{"analysis": "Odile waits.", "commands": [{"keystrokes": "make bows\\n"}]}', "make bows"),
        ('For Odile:\n```json\n{"action": "string", "action_input": {}}\n```', "Call string."),
        ("Odile waits.\n<function=sh>\n<parameter=cmd>make bows</parameter>\n", 'Call sh(cmd="make bows").'),
        ('Odile waits. <invoke name="string"></invoke>', "Call string."),
        ("I will see to Odile's order.\n\n```bash\nmake bows\n```", "make bows"),
        ("For Odile:\n```sql\nSELECT bows\n```", "SELECT bows"),
        ("For Odile:\n<execute_bash>\nmake bows\n</execute_bash>", "make bows"),
        ('[TOOL_CALLS] [{"name": "string", "arguments": {}}]', "Call string."),
    ],
)
def test_a_call_written_as_text_gives_a_hint_without_the_talk(reply, hint):
    messages = [user("Odile needs bows."), assistant(reply), user("ok"), assistant("Odile has her bows.")]
    assert hints(read({"messages": messages})) == [hint]


@pytest.mark.parametrize("answer", ['{"mood": "calm"}', "Here:\n```python\nprint(1)\n```"])
def test_an_answer_in_json_or_code_is_no_call(answer):
    assert played(read({"messages": [ASK, assistant(answer)]})) == [(HARP[0], [(answer, "")])]


@pytest.mark.parametrize(
    ("text", "has_failed"),
    [
        ('Traceback (most recent call last):\n  File "x"\nKeyError: 1', True),
        ('{"error": {"code": 404}}', True),
        ('{"success": false}', True),
        ('{"output": "", "metadata": {"exit_code": 2}}', True),
        ("<returncode>127</returncode>", True),
        ("ValueError: no peg", True),
        ('{"error": null, "pegs": 3}', False),
        ('{"order": 4, "status": "failed"}', False),
        ("<returncode>0</returncode>", False),
        ("No errors were found.", False),
    ],
)
def test_a_call_whose_result_is_an_error_is_not_taught(text, has_failed):
    messages = [ASK, call("force", "c0"), result(text, "c0"), CALL, RESULT]
    assert hints(read({"messages": messages})) == ["Call tune." if has_failed else "Call force, then tune."]


def test_a_failed_call_under_smolagents_roles_is_not_taught():
    def turns(tool, response):
        listed = [{"id": tool, "type": "function", "function": {"name": tool, "arguments": {}}}]
        return [
            assistant(f"Thought: Hm.\n<code>{tool}()</code>"),
            {"role": "tool-call", "content": [{"type": "text", "text": f"Calling tools:\n{listed}"}]},
            {"role": "tool-response", "content": [{"type": "text", "text": response}]},
        ]

    messages = [ASK, *turns("force", "Call id: force\nError:\nIt snapped."), *turns("tune", "Observation:\nin tune")]
    experience = read({"messages": messages})
    assert [step.action for step in experience.episodes[0].steps] == ["force({})", "tune({})"]
    assert hints(experience) == ["Call tune."]


@pytest.mark.parametrize("mark", ["[[ ## note ## ]]\n", "Question: "])
def test_demonstrations_are_not_the_task(mark):
    shots = [user(f"{mark}A4?"), assistant("440"), user(f"{mark}A3?"), assistant("220")]
    records = [{"messages": [*shots, user(f"{mark}{note}?"), assistant("high")]} for note in ("A5", "A6")]
    assert played(read(*records)) == [(f"{mark}{note}?", [("high", "")]) for note in ("A5", "A6")]


def test_the_turns_of_a_game_are_no_demonstrations():
    messages = [user("Observation: a hall"), assistant("north"), user("Observation: a loft"), assistant("rest")]
    assert played(read({"messages": messages}))[0][0] == "Observation: a hall"


@pytest.mark.parametrize("as_saved", [list, json.dumps])
def test_a_task_whose_prompt_is_a_chat_has_the_users_message_as_its_goal(as_saved):
    prompt = as_saved([{"role": "system", "content": "Be brief."}, ASK])
    task = TaskList([{"id": "a", "task": "music", "prompt": prompt}]).private("a")
    assert (task.goal, task.data) == (HARP[0], {"task": "music", "prompt": prompt})
    with pytest.raises(MempiError, match="task 1: its messages have none from the user"):
        TaskList([{"prompt": as_saved([DONE])}])


@pytest.mark.parametrize("tags", [*THINKING_TAGS.items(), ("analysis", "assistantfinal")])
def test_a_thought_in_any_tags_is_no_part_of_a_step(tags):
    opening, closing = tags
    assert without_thinking(f"{opening}Hm.{closing}Done.") == "Done."
