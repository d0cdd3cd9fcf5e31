"""One Stage 2 step beside one step of TRL's GRPOTrainer: python eval/benchmarks/train_step.py --help

Each trainer has a process of its own, for its peak memory, and they take turns. Both sample the same number of hints
for the same prompts, get the same rewards, and take one optimiser step with a KL term. The first step is not counted.
On a GPU, both must fit at once.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any

import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from workloads import Echo, OneStep, peak_bytes, settings

from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.models.cpu.allocator import keep_freed_memory
from mempi.models.cpu.matmul import faster_matmul
from mempi.models.loading import load_model, load_tokenizer, pick_device, pick_dtype
from mempi.rollout.gym.loop import gym_scheduler
from mempi_configs.schema import DistributedConfig
from mempi_train.algorithms.base import make_algorithm
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.groups import play_groups
from mempi_train.rl.update import Updater

SHAPE = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LEARNING_RATE = 1e-5
KL_WEIGHT = 0.04
NEVER_SAMPLED = "<never>"  # as the end token, it gives every hint its full length


class Turns:
    """A trainer's end of the line: it waits for its turn, and reports its seconds and peak bytes."""

    def __init__(self, line: Connection, device: torch.device) -> None:
        self._line = line
        self._cuda = device.type == "cuda"

    def begin(self) -> None:
        self._line.send("ready")
        self._line.recv()
        self._started = time.perf_counter()

    def end(self) -> None:
        peak = peak_bytes()
        if self._cuda:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        self._line.send((time.perf_counter() - self._started, peak))


def prompts_for(options: argparse.Namespace) -> list[str]:
    """Random words of one token each, after which no two sampled hints agree."""
    tokenizer = load_tokenizer(options.model)
    rng = random.Random(0)
    words = [" " + tokenizer.decode([number]).strip() for number in range(min(len(tokenizer), 5000))]
    words = [word for word in words if word[1:].isalnum() and len(tokenizer(word).input_ids) == 1]
    return ["".join(rng.choices(words, k=options.prompt_tokens)) for _ in range(options.steps + 1)]


def check_lengths(options: argparse.Namespace, prompt: Any, hints: list[Any]) -> None:
    assert len(prompt) == options.prompt_tokens
    assert len(set(map(tuple, hints))) == options.hints and {len(hint) for hint in hints} == {options.hint_tokens}


def mempi_steps(options: argparse.Namespace, turns: Turns) -> None:
    if options.no_onednn:
        torch.backends.mkldnn.set_flags(False)
    weights = {"kl_weight": KL_WEIGHT, "learning_rate": LEARNING_RATE, "entropy_weight": 0, "imitation_weight": 0}
    algo = settings(f"algo.group_size={options.hints + 1}", *(f"algo.{k}={v}" for k, v in weights.items())).algo
    shape = PromptFormat("{task}", max_prompt_tokens=options.prompt_tokens, max_hint_tokens=options.hint_tokens)
    guide = Guide.create(options.model, shape, Lora(), options.device, options.dtype)
    guide.tokenizer.add_special_tokens({"eos_token": NEVER_SAMPLED})
    suite = OneStep(prompts_for(options))
    memory = DistributedConfig(gradient_checkpointing=options.recompute, recompute_long_passes=not options.keep)
    updater = Updater(guide, algo, ProcessGroup(options=memory))
    scheduler = gym_scheduler(suite, Echo())
    algorithm = make_algorithm(algo, guide.head)
    decide = partial(algorithm.decide, rng=random.Random(0))
    for step, task in enumerate(suite.goals):
        rewards = iter([0.0, *rewards_for(options)])
        turns.begin()
        groups = play_groups(
            guide, scheduler, scheduler.contexts([task]), decide, lambda *_, r=rewards: next(r), 1.0, step
        )
        updater.update(algorithm.advantages(groups))
        algorithm.after_update(groups, step)
        turns.end()
        hints = groups[0].branches[1:]
        check_lengths(options, groups[0].prompt, [branch.ids for branch in hints])
        assert all(all(branch.content_advantages) for branch in hints)


def trl_steps(options: argparse.Namespace, turns: Turns) -> None:
    from datasets import Dataset  # here, so that they count towards TRL's memory alone
    from trl import GRPOConfig, GRPOTrainer

    class Timing(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end()

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        check_lengths(options, tokenizer(prompts[0]).input_ids, completion_ids)
        return rewards_for(options)

    device = pick_device(options.device)
    tokenizer = load_tokenizer(options.model)
    dtype = pick_dtype(options.dtype, device)
    rows = options.trl_rows or options.hints
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=options.steps + 1,
            num_generations=options.hints,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=options.hints // rows,
            max_completion_length=options.hint_tokens,
            generation_kwargs={"min_new_tokens": options.hint_tokens},
            beta=KL_WEIGHT,
            learning_rate=LEARNING_RATE,
            bf16=dtype == torch.bfloat16,
            activation_checkpointing=False,
            use_cpu=device.type == "cpu",
            dataloader_pin_memory=False,
            shuffle_dataset=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            load_model(options.model, device, dtype),
            reward,
            config,
            Dataset.from_dict({"prompt": prompts_for(options)}),
            processing_class=tokenizer,
            callbacks=[Timing()],
            peft_config=LoraConfig(
                r=Lora.rank, lora_alpha=Lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
            ),
        ).train()


def rewards_for(options: argparse.Namespace) -> list[float]:
    return [reward for reward, _ in zip(cycle([1.0, 0.0]), range(options.hints))]


def child(steps: Callable[[argparse.Namespace, Turns], None], options: argparse.Namespace, line: Connection) -> None:
    sys.stdout = sys.stderr
    keep_freed_memory()  # as mempi's commands do; TRL gets it too
    steps(options, Turns(line, pick_device(options.device)))


def save_random_model(options: argparse.Namespace, folder: str) -> None:
    *sizes, vocabulary = options.shape
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    config = LlamaConfig(**dict(zip(SHAPE, sizes, strict=True)), vocab_size=vocabulary, eos_token_id=0)
    with (device := pick_device(options.device)):
        LlamaForCausalLM._from_config(config, dtype=pick_dtype(options.dtype, device)).save_pretrained(folder)
    torch.cuda.empty_cache()


def floor_seconds(options: argparse.Namespace) -> float:
    """Each token once through the linear layers for sampling, the reference, the loss and its gradient, at the speed
    of a large matrix product. Attention is left out."""
    config = AutoConfig.from_pretrained(options.model)
    device = pick_device(options.device)
    width = config.hidden_size
    written = options.hints * options.hint_tokens
    attention = 2 * width * width * (1 + config.num_key_value_heads / config.num_attention_heads)
    layers = config.num_hidden_layers * (attention + 3 * width * config.intermediate_size)
    flops = 4 * 2 * (layers * (options.prompt_tokens + written) + width * config.vocab_size * written)
    side = 2048 if device.type == "cpu" else 8192
    square = torch.randn(side, side, device=device, dtype=pick_dtype(options.dtype, device))
    times = []
    for _ in range(5):
        started = time.perf_counter()
        (faster_matmul(square, square) or torch.mm)(square, square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return float(flops / (2 * side**3 / min(times)))


def race(options: argparse.Namespace) -> dict[str, list[tuple[float, int]]]:
    context = multiprocessing.get_context("spawn")
    lines = {}
    for name, steps in {"mempi": mempi_steps, "trl": trl_steps}.items():
        lines[name], its_end = context.Pipe()
        context.Process(target=child, args=(steps, options, its_end), daemon=True).start()
        its_end.close()
    for line in lines.values():
        line.recv()
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in lines}
    for step in range(options.steps + 1):
        for name, line in lines.items():
            line.send("go")
            found[name].append(line.recv())
            print(f"step {step}, {name}: {found[name][-1][0]:.2f} s", flush=True)
            if step < options.steps:
                line.recv()
    for process in context.active_children():
        process.join()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = ("LAYERS", "WIDTH", "MLP", "HEADS", "KV_HEADS", "VOCABULARY")
    parser.add_argument("--shape", nargs=6, type=int, metavar=sizes, help="a random Llama instead; needs no download")
    for name, value in {"prompt-tokens": 512, "hints": 8, "hint-tokens": 32, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=value, help="default: %(default)s")
    parser.add_argument("--trl-rows", type=int, help="hints in each of TRL's micro-batches; default: all")
    parser.add_argument("--recompute", action="store_true", help="mempi with distributed.gradient_checkpointing")
    parser.add_argument("--keep", action="store_true", help="mempi without distributed.recompute_long_passes")
    parser.add_argument("--no-onednn", action="store_true", help="on AMD, mempi's products through MKL, like TRL's")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    if options.hints < 2 or options.steps < 1 or options.hints % (options.trl_rows or 1):
        parser.error("give at least 2 hints and 1 step, and --trl-rows that divide the hints")
    with tempfile.TemporaryDirectory() as folder:
        if options.shape:
            save_random_model(options, folder)
            options.model = folder
        found = race(options)
        floor = floor_seconds(options)
    seconds = {name: statistics.median(each for each, _ in steps[1:]) for name, steps in found.items()}
    gib = {name: steps[-1][1] / 2**30 for name, steps in found.items()}
    for name in found:
        print(f"{name}: {seconds[name]:.2f} s a step, {gib[name]:.2f} GiB at its peak")
    print(f"floor: {floor:.2f} s")
    ratios = {"ratio": seconds["trl"] / seconds["mempi"], "memory_share": gib["mempi"] / gib["trl"]}
    print(json.dumps({**ratios, "seconds": seconds, "peak_gib": gib, "floor_seconds": floor}))


if __name__ == "__main__":
    main()
