"""A customer-support agent on pydantic-ai, with its own loop and tools. It knows nothing of mempi."""

import os

from pydantic_ai import Agent, RunContext

# The shop's unwritten policy, which the agent is never told.
POLICY = {"kettle": "replace", "lamp": "refund", "mug": "voucher"}

agent = Agent(
    f"openai-chat:{os.environ['SUPPORT_MODEL']}",  # at OPENAI_BASE_URL, with OPENAI_API_KEY
    deps_type=list,  # the remedies given so far
    instructions="You work in customer support. Settle the complaint with exactly one tool.",
)


@agent.tool
def replace(context: RunContext[list]) -> str:
    """Send a new item."""
    context.deps.append("replace")
    return "A new one is on its way."


@agent.tool
def refund(context: RunContext[list]) -> str:
    """Pay the money back."""
    context.deps.append("refund")
    return "The money is paid back."


@agent.tool
def voucher(context: RunContext[list]) -> str:
    """Give a voucher for the shop."""
    context.deps.append("voucher")
    return "The voucher is sent."
