"""A short extraction prompt, for a model that has no room for Mem0's own or cannot follow it."""

import json

from mempi.types import Messages

INSTRUCTIONS = (
    "You keep an agent's memory. From a task and what was learned on it, extract the facts that would help with other "
    "tasks. Each fact is one short sentence that makes sense alone. Reply with JSON alone."
)

# A small model copies a format from worked examples, and not from a description.
EXAMPLES = (
    (
        "Send the March invoice to the auditor.\nThe inbox is open.",
        "You see the March invoice under Billing. You see the auditor's address under Contacts.",
        ["The March invoice is under Billing.", "The auditor's address is under Contacts."],
    ),
    (
        "Restart the web server.",
        "Run nginx -t, then run systemctl restart nginx.",
        ["To restart the web server, run nginx -t, then systemctl restart nginx."],
    ),
)


def extraction_prompt(task: str, experience: str) -> Messages:
    """Asks for the facts in one exchange, in the JSON that Mem0 reads."""
    messages = [{"role": "system", "content": INSTRUCTIONS}]
    for example_task, learned, facts in EXAMPLES:
        answer = json.dumps({"memory": [{"text": fact} for fact in facts]})
        messages += [_question(example_task, learned), {"role": "assistant", "content": answer}]
    return [*messages, _question(task, experience)]


def _question(task: str, experience: str) -> dict[str, str]:
    return {"role": "user", "content": f"Task: {task}\nLearned: {experience}"}
