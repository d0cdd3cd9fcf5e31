"""A guide's model card, with what its run measured for exactly these weights."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from mempi.guide.storage import CARD, CARD_TITLE, fingerprint, guide_files, read_settings
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi.runtime.run_folder import RESULTS
from mempi.utils.files import read_json, write_text
from mempi_eval import tables
from mempi_eval.results import FORMAT
from mempi_eval.verdict import verdict_of, verdict_without_comparison
from mempi_train.rl.checkpoints import STATE, read_progress

log = logging.getLogger(__name__)

WITH_MEMPI = f"""{CARD_TITLE}

It reads an agent's task and observation, and either abstains or writes a short hint for the agent's prompt.

## Use

```python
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


def write_card(target: Path, source: Path) -> None:
    """Writes the card of the guide in `target`, unless the user has written or edited the one that is there.

    `source` is the guide or the checkpoint that `target` was made from, where it lies in its run's folder.
    """
    own_files = guide_files(target)
    if own_files.others_among([CARD]):
        log.info("%s is yours, and stays as it is", target / CARD)
        return
    settings = read_settings(target)
    base = read_settings(source).base_model
    on_hub = base and base.count("/") == 1 and not Path(base).exists()
    header = [
        "---",
        "tags: [mempi]",
        "pipeline_tag: text-generation",
        *[f"base_model: {json.dumps(base)}"] * bool(on_hub),
    ]
    needs = "" if settings.base_model is None else ", but with peft installed"
    plain = "" if settings.prompt.screenshot else WITHOUT_MEMPI.format(needs=needs, encode=ENCODE[settings.prompt.chat])
    results = _measured(source) or _in_its_card(source) or "None were recorded for these weights.\n"
    with own_files.writing([CARD]):
        write_text(target / CARD, "\n".join([*header, "---", "", WITH_MEMPI + plain, "## Results", "", results]))


def _in_its_card(source: Path) -> str:
    """A guide that has left its run's folder still has its results there."""
    card = source / CARD
    return card.read_text("utf-8", errors="replace").partition("## Results")[2].lstrip() if card.exists() else ""


def _measured(source: Path) -> str:
    is_checkpoint = (source / STATE).exists()
    run = source.resolve().parents[is_checkpoint]
    same = (run / "guide").is_dir() and fingerprint(run / "guide") == fingerprint(source)
    if same and (run / RESULTS).exists():
        results = read_json(run / RESULTS, FORMAT)
        where = tables.markdown_text(tables.title(results))
        table = tables.as_markdown(results["results"], results["notes"])
        verdict = _listed(verdict_of(results, run, run))
        return f"On {where}. This guide is `mempi`; brackets hold 95% intervals.\n\n{verdict}\n{table}"
    verdict = _listed(verdict_without_comparison(run)) if same else ""
    step = read_progress(source).step if is_checkpoint else None
    for row in MetricsLog(run / METRICS).read():
        if (row["stage"], row["step"]) == ("validation", step):
            return (
                "On the validation tasks, where its threshold was picked: success {success:.3f}, against "
                "{success_abstain:.3f} without hints; speak rate {speak_rate:.2f}.\n".format(**row)
            ) + (verdict and f"\n{verdict}")
    return verdict


def _listed(sentences: Sequence[str]) -> str:
    return "".join(f"- {tables.markdown_text(sentence)}\n" for sentence in sentences)
