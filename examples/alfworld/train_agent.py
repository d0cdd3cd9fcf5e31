"""Fine-tunes an agent for ALFWorld on some of the training games: python train_agent.py <ALFWorld's data folder>

With `env.agent_games`, a guide's training leaves those games out. The command goes on after an interruption.
"""

import argparse
import random
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from demonstrator import Demonstration, Demonstrator, UsualPlaces
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from mempi.utils.files import read_json, write_json
from mempi.utils.own_files import OwnFiles
from mempi.utils.progress import Progress
from mempi_envs.text.alfworld import Alfworld, AlfworldEnv

MAX_STEPS = 30
# Half of the games have no hint. A wrong hint teaches the agent to go on searching.
TRUE_HINTS = 0.3
WRONG_HINTS = 0.2
UNTAUGHT = -100


def demonstrate(env: AlfworldEnv, task_id: str, usual: UsualPlaces) -> Demonstration:
    """One game, played with no hint, a true one or a wrong one."""
    rng = random.Random(task_id)
    player = Demonstrator(env, task_id, usual)
    alone = player.play(2 * MAX_STEPS)
    tips = [found[1] for action, _ in alone.steps if (found := re.fullmatch("take .+ from (.+)", action))]
    chance = rng.random()
    if chance >= TRUE_HINTS + WRONG_HINTS or not alone.won:
        return Demonstration(alone.goal, alone.room, alone.steps[:MAX_STEPS])
    if chance < WRONG_HINTS:
        tips = rng.choices(player.places, k=len(tips))
    hinted = player.play(MAX_STEPS, tips)
    hinted.hint = player.hint(tips, rng)
    return hinted


def demonstrations(suite: Alfworld, folder: Path) -> list[Demonstration]:
    """Those of the agent's games, each kept in a file of its own."""
    task_ids = suite.agent_games
    usual = UsualPlaces(suite.read(task_id)["pddl_problem"] for task_id in task_ids)
    env = suite.make_env()
    progress = Progress("demonstrating", len(task_ids))
    found = []
    for task_id in task_ids:
        path = folder / f"{Path(task_id).name}.json"
        if not path.exists():
            write_json(path, asdict(demonstrate(env, task_id, usual)))
        found.append(Demonstration(**read_json(path)))
        progress.advance()
    return found


def as_tokens(shown: Demonstration, tokenizer: Any) -> dict[str, list[int]]:
    """The game as the agent's prompts have it. Each label is the token to write next, and only actions are taught."""
    hint = f"Hint: {shown.hint}\n" if shown.hint else ""
    ids: list[int] = []
    labels: list[int] = []
    seen = f"Task: {shown.goal}\n{hint}{shown.room}\n"
    for action, result in shown.steps:
        read = tokenizer.encode(seen)
        written = tokenizer.encode(f"> {action}")
        ids += read + written
        labels += [UNTAUGHT] * (len(read) - 1) + written + [tokenizer.eos_token_id]
        seen = f"\n{result}\n"
    return {"input_ids": ids[: tokenizer.model_max_length], "labels": labels[: tokenizer.model_max_length]}


class ActionTrainer(Trainer):
    """Takes one game at a time, and spares the output layer the tokens that are not taught."""

    def compute_loss(self, model: Any, inputs: Any, *_: Any, num_items_in_batch: Any = None, **__: Any) -> Any:
        labels = inputs["labels"][0]
        taught = (labels != UNTAUGHT).nonzero()[:, 0]
        logits = model(inputs["input_ids"], logits_to_keep=taught).logits[0]
        return torch.nn.functional.cross_entropy(logits, labels[taught], reduction="sum") / num_items_in_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--out", type=Path, default=Path("outputs/alfworld"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal model without a chat template")
    parser.add_argument("--games", type=int, default=1000)
    options = parser.parse_args()
    agent_files = OwnFiles(options.out / "agent")
    agent_files.refuse_clashes(["config.json"])  # another model is never replaced

    suite = Alfworld(options.data_dir, agent_games=options.games)
    shown = demonstrations(suite, options.out / "demonstrations")

    torch.set_float32_matmul_precision("medium")  # twice as fast where the processor multiplies in bfloat16
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    model.get_input_embeddings().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # one epoch cannot overfit
    checkpoints = options.out / "agent_checkpoints"
    arguments = TrainingArguments(
        str(checkpoints),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=4e-4,
        warmup_steps=20,
        logging_steps=20,
        save_steps=50,
        save_total_limit=1,
        report_to="none",
    )
    trainer = ActionTrainer(model, arguments, train_dataset=[as_tokens(each, tokenizer) for each in shown])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(str(checkpoints)))
    with agent_files.replacing("config.json") as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
    print(f"agent.model={options.out / 'agent'} env.agent_games={options.games}")


if __name__ == "__main__":
    main()
