"""The part of a model card that says how to run the model, for each kind of export."""

import shlex
from pathlib import Path

from mempi.guide.storage import Settings
from mempi.utils.files import read_json

VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes, from its default on

WITH_MEMPI = """```python
from mempi import Guide

guide = Guide.from_pretrained(folder)
hint = guide.advise(task=task, observation=observation).text  # None: it abstains
```
"""

WITHOUT_MEMPI = """
Without mempi{needs}. Keep the prompt within `max_prompt_tokens` by cutting the observation's end.

```python
import json, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

settings, head = json.load(open(f"{{folder}}/guide.json")), load_file(f"{{folder}}/decision_head.safetensors")
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(folder)
text = settings["prompt"]["template"].replace("{{task}}", task).replace("{{observation}}", observation)
inputs = {encode}
state = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]
speak_probability = (((state - head["mean"]) / head["scale"]) @ head["weight"] + head["bias"]).sigmoid().item()
hint = None
if speak_probability >= settings["threshold"]:
    greedy = dict(do_sample=False, repetition_penalty=1.0, eos_token_id=tokenizer.eos_token_id)
    ids = model.generate(**inputs, **greedy, max_new_tokens=settings["prompt"]["max_hint_tokens"])
    hint = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
```
"""
ENCODE = {
    False: 'tokenizer(text, return_tensors="pt")',
    True: 'tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True, '
    'return_tensors="pt")',
}

IN_VLLM = """
In vLLM (untried), from this folder:

```sh
{command}
```

Send the filled template of `guide.json` {route}, with `model="guide"` and `temperature=0`.
**vLLM does not read the decision head, so this folder always speaks there.** `mempi-export format=transformers` makes
a model that abstains in vLLM too.
"""
ROUTE = {False: "to `/v1/completions`", True: "as the user's message"}

STANDALONE = """Send the task as the user's message, and any first observation as the system message.
The reply is the hint, and an empty reply means that the guide abstains.
It was trained on prompts of up to {max_prompt_tokens:,} tokens; cut the end of a longer observation.
{pattern}
```sh
{commands}
```

```python
from openai import OpenAI

client = OpenAI(base_url="http://localhost:{port}/v1", api_key="none"){other_port}
messages = [{{"role": "system", "content": observation}}, {{"role": "user", "content": task}}]
reply = client.chat.completions.create(model="guide", messages=messages, temperature=0, max_tokens={max_hint_tokens})
hint = (reply.choices[0].message.content or "").strip() or None
```
"""
PATTERN = "\nIn training, the task and the observation were these groups of the user's request:\n\n```text\n{}\n```\n"
GGUF_COMMANDS = """llama-server -m guide.gguf   # in this folder; or else:
ollama create guide -f Modelfile"""
PIPELINE = """
Or with no server:

```python
from transformers import pipeline

guide = pipeline("text-generation", folder)
messages = [{"role": "system", "content": observation}, {"role": "user", "content": task}]
hint = guide(messages)[0]["generated_text"][-1]["content"].strip() or None
```
"""


def two_headed_usage(folder: Path, settings: Settings) -> str:
    """For a guide folder: with mempi, with transformers alone, and in vLLM."""
    if settings.prompt.screenshot:
        return WITH_MEMPI
    needs = "" if settings.base_model is None else ", but with peft installed"
    in_vllm = IN_VLLM.format(command=_vllm_command(folder, settings), route=ROUTE[settings.prompt.chat])
    return WITH_MEMPI + WITHOUT_MEMPI.format(needs=needs, encode=ENCODE[settings.prompt.chat]) + in_vllm


def standalone_usage(export_format: str, settings: Settings) -> str:
    """For a model that abstains by itself."""
    is_gguf = export_format == "gguf"
    served = STANDALONE.format(
        max_prompt_tokens=settings.prompt.max_prompt_tokens,
        max_hint_tokens=settings.prompt.max_hint_tokens,
        pattern=PATTERN.format(settings.task_pattern) if settings.task_pattern else "",
        commands=GGUF_COMMANDS if is_gguf else "vllm serve . --served-model-name guide   # in this folder; untried",
        port=8080 if is_gguf else 8000,
        other_port="  # Ollama's port is 11434" if is_gguf else "",
    )
    return served if is_gguf else served + PIPELINE


def _vllm_command(folder: Path, settings: Settings) -> str:
    if settings.base_model is None:
        return "vllm serve . --served-model-name guide"
    rank = read_json(folder / "adapter_config.json")["r"]
    allowed = next((allowed for allowed in VLLM_RANKS if allowed >= rank), None)
    if allowed is None:
        return f"# vLLM takes no adapter of rank {rank}; export with merge=true"
    command = f"vllm serve {shlex.quote(settings.base_model)} --enable-lora --lora-modules guide=."
    return command if allowed == VLLM_RANKS[0] else f"{command} --max-lora-rank {allowed}"
