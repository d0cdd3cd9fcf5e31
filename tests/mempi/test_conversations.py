"""One conversation reads the same in every API's form."""

import json

import pytest

from mempi import MempiError, RolloutResult, Step, Task
from mempi.formats.messages import find_request, read_dialogue, read_messages
from mempi.formats.messages.chat import as_chat
from mempi.rollout.own_loop.results import episode_from

ASK = "Water the fern.\nIt is dry."
FERN = {"plant": "fern"}
ARGUMENTS = json.dumps(FERN)
STEPS = (Step(f"water({ARGUMENTS})", "wet"), Step("Done.", ""))


def parts(kind):
    return [{"type": kind, "text": line} for line in ASK.split("\n")]


FORMS = {
    "chat": [
        {"role": "developer", "content": "Rules."},
        {"role": "user", "content": parts("text")},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "water", "arguments": ARGUMENTS}}]},
        {"role": "tool", "tool_call_id": "c", "content": "wet"},
        {"role": "assistant", "content": "<think>Hm.</think>Done."},
    ],
    "responses": [
        {"role": "system", "content": "Rules."},
        {"type": "message", "role": "user", "content": parts("input_text")},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "id": "item", "call_id": "c", "name": "water", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c", "output": "wet"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
    ],
    "anthropic": [
        {"role": "system", "content": "Rules."},
        {"role": "user", "content": [{"type": "text", "text": "<system-reminder>x</system-reminder>"}, *parts("text")]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "c", "name": "water", "input": FERN},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"text": "wet"}]}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Done."}]},
    ],
    "sharegpt": [
        {"from": "system", "value": "Rules."},
        {"from": "human", "value": ASK},
        {"from": "function_call", "value": json.dumps({"name": "water", "arguments": FERN})},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Done."},
    ],
    "hermes": [
        {"from": "system", "value": "Rules."},
        {"from": "human", "value": ASK},
        {"from": "gpt", "value": f"<tool_call>\n{json.dumps({'name': 'water', 'arguments': FERN})}\n</tool_call>"},
        {"from": "tool", "value": "wet"},
        {"from": "gpt", "value": "Done."},
    ],
    "react": [
        {"role": "system", "content": "Rules."},
        {"role": "user", "content": ASK},
        {"role": "ai", "content": f"Thought: Hm.\nAction: water\nAction Input: {ARGUMENTS}\nObservation: made up"},
        {"role": "user", "content": "Observation: wet"},
        {"role": "ai", "content": "Thought: Hm."},
        {"role": "user", "content": "OK."},
        {"role": "ai", "content": "Done."},
    ],
    "gemini": [
        {"role": "system", "parts": [{"text": "Rules."}]},
        {"role": "user", "parts": [{"text": ASK}]},
        {"role": "model", "parts": [{"functionCall": {"name": "water", "args": FERN}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "water", "response": "wet"}}]},
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Done."}]},
    ],
    "langchain": [
        {"type": "system", "content": "Rules."},
        {"type": "human", "data": {"content": ASK}},
        {"type": "ai", "content": "", "tool_calls": [{"id": "c", "name": "water", "args": FERN, "type": "tool_call"}]},
        {"type": "tool", "tool_call_id": "c", "content": "wet", "status": "success"},
        {"type": "ai", "content": "Done."},
    ],
}


def chat(*turns):
    return read_messages([{"role": role, "content": text} for role, text in turns])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_request_and_steps(form):
    messages = read_messages(FORMS[form])
    dialogue = read_dialogue(messages)
    assert (dialogue.instructions, dialogue.request.text, dialogue.request.index) == ("Rules.", ASK, 1)
    assert dialogue.steps == read_dialogue(read_messages(as_chat(messages))).steps == STEPS
    episode = episode_from(RolloutResult(0, messages=FORMS[form]), Task("t", ASK), None, None)
    assert episode.steps == STEPS
    assert {each["role"] for each in episode.messages} <= {"system", "developer", "user", "assistant", "tool"}


def test_results_images_and_text_of_one_item_keep_its_index():
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No.", "is_error": True}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "AAAA"}}
    tool, user = read_messages([{"type": "reasoning"}, {"role": "user", "content": [result, image, *parts("text")]}])
    assert (tool.role, tool.index, tool.results[0].error) == ("tool", 1, True)
    assert (user.text, user.index, user.images) == (ASK, 1, ("data:image/jpeg;base64,AAAA",))


@pytest.mark.parametrize("call_id", ["", "same"])
def test_results_without_distinct_ids_answer_the_calls_in_order(call_id):
    calls = [{"id": call_id, "function": {"name": name}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": call_id, "content": text} for text in "AB"]
    messages = read_messages([{"role": "assistant", "tool_calls": calls}, *results])
    assert read_dialogue(messages).steps == (Step("a()", "A"), Step("b()", "B"))


@pytest.mark.parametrize(
    ("first", "reply", "is_request"),
    [
        ("Hello!", "How can I help?", False),
        ("You are a gardener. Reply with an Action line.", "OK", False),
        ("<environment_context>\n/home\n</environment_context>", "", False),
        ("Hello! Prune the rose.", "Which one?", True),
        ("Prune the rose.", "OK", True),
    ],
)
def test_greetings_instructions_and_injected_context_are_not_the_request(first, reply, is_request):
    assert find_request(chat(("user", first), ("assistant", reply), ("user", ASK))).text == (
        first if is_request else ASK
    )


def test_a_thought_with_a_block_of_code_is_that_code():
    messages = chat(("user", ASK), ("assistant", "THOUGHT: Hm.\n```bash\nls -a\n```"), ("user", "pot"))
    assert read_dialogue(messages).steps == (Step("ls -a", "pot"),)


def test_an_unknown_role_is_named_and_a_broken_message_refused(caplog):
    assert not chat(("narrator", "Meanwhile."))
    assert "'narrator'" in caplog.text
    with pytest.raises(MempiError, match="message 2 cannot be read: a tool call has no name"):
        read_messages([{"role": "user", "content": ASK}, {"role": "assistant", "tool_calls": [{"id": "c"}]}])
