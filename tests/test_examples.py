"""The examples that attach an agent with its own loop, or an algorithm, run as a user would run them."""

import ast
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import need_module
from helpers import DOORS, config, read_jsonl
from safetensors.torch import load_file

from mempi import Guide
from mempi.types import Observation, Step, Task, Turn
from mempi_configs.plugins import build
from mempi_train import train
from mempi_train.commands.export import export

EXAMPLES = Path(__file__).parents[1] / "examples"
REMEDIES = ["replace", "refund", "voucher"]


def support_model(request):
    """Gives the remedy that its instructions name, or else the first; while exploring, any."""
    messages = request["messages"]
    message = {"role": "assistant", "content": "Done."}
    if messages[-1]["role"] == "user":
        told = " ".join(each["content"] for each in messages[:-1])
        guess = random.Random(f"{messages}{len(support_model.seen)}").choice(REMEDIES)
        named = [each for each in REMEDIES if each in told] or [guess if request["temperature"] else REMEDIES[0]]
        support_model.seen.append(named[0])
        call = {"id": "c", "type": "function", "function": {"name": named[0], "arguments": "{}"}}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
    reply = {"id": "r", "object": "chat.completion", "created": 1, "model": "m"}
    reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
    reply["usage"] = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
    return 200, json.dumps(reply), {}


def test_a_pydantic_ai_agent_gets_a_guide(endpoint, monkeypatch):
    need_module("pydantic_ai")
    script = EXAMPLES / "support/train_guide.py"
    code = [line for line in script.read_text().splitlines()[1:] if line.strip()]
    assert len(code) <= 15 and "mempi" not in ast.unparse(
        ast.parse(script.with_name("support_agent.py").read_text()).body[1:]
    )
    support_model.seen = []
    endpoint.answer = support_model
    for name, value in {"OPENAI_BASE_URL": endpoint.url, "OPENAI_API_KEY": "k", "SUPPORT_MODEL": "m"}.items():
        monkeypatch.setenv(name, value)
    options = ["guide=tiny", "guide.prompt.template='{task}'", "guide.prompt.max_hint_tokens=12", "env.concurrency=4"]
    options += ["distill={epochs:40,learning_rate:3e-3}", "algo={steps:2,tasks_per_step:4,group_size:3}"]
    subprocess.run([sys.executable, script, *options, "memories=[none,retrieval,mempi]"], check=True)

    rows = {row["memory"]: row for row in json.loads(Path("outputs/support/results.json").read_text())["results"]}
    assert rows["mempi"]["success"] > rows["none"]["success"] and rows["none"]["agent_tokens"] == 200
    assert {row["hint"] for row in read_jsonl("outputs/support/bank.jsonl")} == {f"Call {each}." for each in REMEDIES}
    export(config("checkpoint=outputs/support", "output_dir=guide", name="export"))
    assert Guide.from_pretrained("guide").advise(task="Order 3: my lamp arrived broken.").speak_probability > 0


@pytest.mark.variant
def test_the_notebook_runs():
    need_module("nbclient")
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    success = ast.literal_eval(notebook.cells[-1].outputs[-1]["data"]["text/plain"])
    assert success["mempi"] > success["none"] + 0.3 and Path("outputs/vending/guide/README.md").exists()


def test_an_algorithm_from_outside_trains_and_resumes_exactly():
    shutil.copy(EXAMPLES / "my_algorithm.py", ".")
    options = [*DOORS, "guide=tiny", "distill.enabled=false", "algo.imitation_weight=0", "memories=[]"]
    options += ["algo={steps:5,save_every:2,group_size:3,tasks_per_step:4}", "guide.prompt.max_hint_tokens=3"]
    own = ["+algo._target_=my_algorithm.Reinforce", "+algo.momentum=0.5"]

    def outcome(folder, overrides, callbacks=()):
        train(output_dir=folder, overrides=[*options, *overrides], callbacks=callbacks)
        last = Path(folder, "checkpoints/step-000005")
        tensors = {name: each.tolist() for name, each in load_file(last / "trainer.safetensors").items()}
        losses = [
            row.get("reinforce_loss") for row in read_jsonl(f"{folder}/metrics.jsonl") if row["stage"] == "reinforce"
        ]
        return tensors, json.loads((last / "trainer.json").read_text())["algorithm"], losses

    def stop(stage, step, metrics):
        if (stage, step) == ("reinforce", 3):
            raise SystemExit

    with pytest.raises(SystemExit):
        outcome("cut", own, [stop])
    tensors, state, losses = outcome("cut", own)
    assert (tensors, state, losses) == outcome("whole", own) and state["baseline"] != 0 and all(losses)
    assert any(tensors["head/weight"]) and tensors["head/weight"] != outcome("built-in", [])[0]["head/weight"]


def test_the_alfworld_agent_is_taught_the_prompts_that_it_will_get(alfworld_data, monkeypatch):
    data = str(alfworld_data / "alfworld")
    subprocess.run([sys.executable, EXAMPLES / "alfworld/train_agent.py", data, "--games", "4"], check=True)
    shown = [json.loads(path.read_text()) for path in Path("outputs/alfworld/demonstrations").iterdir()]
    assert len(shown) == 4
    assert any(each["steps"][-1][0].startswith(("put", "use")) for each in shown)

    monkeypatch.syspath_prepend(EXAMPLES / "alfworld")
    from train_agent import Demonstration, as_tokens

    agent = build("agent", config("experiment=alfworld", f"env.data_dir={data}").agent)
    model = agent.language_model
    for game in (Demonstration(**{**each, "hint": hint}) for each in shown for hint in (None, "Take a.")):
        taught = as_tokens(game, model.tokenizer)
        first, second = (Step(*step) for step in game.steps[:2])
        turn = Turn(Task("t", game.goal), game.room, (first,), Observation(first.result), game.hint)
        prompt = model.encode(agent.prompt(turn))
        assert taught["input_ids"][: len(prompt)] == prompt
        assert model.tokenizer.decode(taught["labels"][len(prompt) - 1 :][:3]) in f"> {second.action}"
