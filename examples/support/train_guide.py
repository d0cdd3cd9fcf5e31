"""Trains a guide for the agent beside this file: python train_guide.py [option=value ...]"""

import sys

from support_agent import POLICY, agent

from mempi import RolloutResult, Task
from mempi_train import train


async def run(task: Task, hint: str | None, temperature: float) -> RolloutResult:
    remedies = []
    result = await agent.run(task.goal, instructions=hint, deps=remedies, model_settings={"temperature": temperature})
    return RolloutResult(remedies == [task.data], messages=result.all_messages(), tokens=result.usage.total_tokens)


orders = [(number, item) for number in range(20) for item in POLICY]
tasks = [Task(f"{item}-{n}", f"Order {n}: my {item} arrived broken.", data=POLICY[item]) for n, item in orders]
train(run, tasks, output_dir="outputs/support", overrides=sys.argv[1:])
