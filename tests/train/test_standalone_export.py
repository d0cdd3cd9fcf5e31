"""Exports that abstain by themselves: in a plain pipeline, and in a real llama.cpp."""

import json
import os
import shutil
import socket
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import need, need_module
from helpers import config, shake, tiny_guide
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, pipeline

from mempi import Guide, MempiError
from mempi.bank.bank import save_bank
from mempi.finetuning.sft import fine_tune
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.objective.linear_fit import fit_logistic
from mempi.types import Entry
from mempi.utils.files import write_jsonl
from mempi.utils.supervisor import SupervisedProcess
from mempi_envs.web.hosted import outage
from mempi_train.commands.export import export
from mempi_train.standalone.agreement import measure_agreement
from mempi_train.standalone.answers import Answer
from mempi_train.standalone.tasks import find_tasks

STORED = Path(__file__).parents[1] / "stored" / "run-4"
PLACES = {"kettle": "attic", "lamp": "cellar", "mug": "garden", "drum": "shed"}
NEEDS_HINT = ("kettle", "lamp")
BANK = [
    Entry(
        f"Order {1000 + 37 * number}: {item}, the {item}",
        f"You're in hall {number % 3}.",
        f"{place.title()}, try there.",
    )
    for number in range(15)
    for item, place in PLACES.items()
]
UNSEEN = [(f"Order 1234: {item}, the {item}", "You're in hall 1.") for item in PLACES]

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
SHAPES = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
}


def small_tokenizer(architecture):
    """Llama 3's kind, which adds a start token, or Qwen's."""
    is_llama = architecture == "llama"
    words = Regex(WORDS.replace("DIGITS", r"\p{N}{1,3}" if is_llama else r"\p{N}"))
    tokenizer = Tokenizer(models.BPE())
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=["<s>", "</s>"], initial_alphabet=bytewise.alphabet())
    tokenizer.train_from_iterator([text for entry in BANK for text in (entry.task, entry.hint)], trainer)
    if is_llama:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT, **tokens)


def small_guide(folder, architecture):
    """It has learned the bank's hints, and to speak for two of the four items. Qwen's have spare rows, and chat."""
    torch.manual_seed(0)
    tokenizer = small_tokenizer(architecture)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 2048}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
    rows = len(tokenizer) + (0 if architecture == "llama" else 5)
    shape = AutoConfig.for_model(architecture, vocab_size=rows, **sizes, **heads, **SHAPES[architecture])
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    prompt = PromptFormat('{{"Task"}} {task}\n{observation}\nHint →\n', architecture != "llama", max_hint_tokens=12)
    guide = Guide.create(str(folder / "base"), prompt, None, "cpu")
    fine_tune(guide, BANK, epochs=20, learning_rate=3e-3, batch_size=12, seed=0)
    states = guide.prefill([guide.encode(entry.task, entry.observation) for entry in BANK]).features
    speaks = torch.tensor([any(item in entry.task for item in NEEDS_HINT) for entry in BANK])
    guide.head.fit(states, lambda rows: fit_logistic(rows, speaks, torch.ones(len(BANK)), 10.0))
    guide.save_pretrained(folder / "guide")
    save_bank(folder / "bank.jsonl", BANK)
    expected = [guide.advise(*task).text for task in UNSEEN]
    assert expected == [BANK[0].hint, BANK[1].hint, None, None]
    return guide, expected


@pytest.fixture(scope="module", params=SHAPES)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, *small_guide(folder, request.param)


only_llama = pytest.mark.parametrize("trained", ["llama"], indirect=True)


def exported(checkpoint, *overrides):
    export(config(f"checkpoint={checkpoint}", "output_dir=out", *overrides, name="export"))
    return Path("out/README.md").read_text()


def messages(task, observation):
    return [{"role": "system", "content": observation}, {"role": "user", "content": task}]


def by_the_pipeline(tasks=UNSEEN, **options):
    guide = pipeline("text-generation", "out", device="cpu")
    return [guide(messages(*task), **options)[0]["generated_text"][-1]["content"].strip() or None for task in tasks]


@contextmanager
def llama_server(model):
    import httpx

    program = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    need(program, "llama.cpp's llama-server, on the PATH or named in $LLAMA_SERVER")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = SupervisedProcess([program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1"])
    try:
        while outage(f"http://127.0.0.1:{port}/health"):
            assert server.process.poll() is None
            time.sleep(0.1)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
            yield client
    finally:
        server.stop()


def test_a_plain_pipeline_abstains_where_the_guide_does(trained):
    folder, _, expected = trained
    card = exported(folder / "guide", "format=transformers")
    assert by_the_pipeline() == expected
    assert "decides as the guide does on 20 of 20 tasks" in card and "vllm serve ." in card
    assert [path.name for path in Path("out").glob("*.safetensors")] == ["model.safetensors"]


@only_llama
def test_so_does_the_cards_own_code_and_a_client_that_samples(trained):
    folder, _, expected = trained
    code = exported(folder / "guide", "format=transformers", "dtype=bfloat16").split("```python\n")[-1].split("```")[0]
    scope = {"folder": "out", "task": UNSEEN[0][0], "observation": UNSEEN[0][1]}
    exec(code, scope)
    assert scope["hint"] == expected[0]
    assert by_the_pipeline(UNSEEN[2:] * 4, top_k=50, temperature=2.0) == [None] * 8


def test_llama_cpp_reads_the_same_tokens_and_gives_the_same_answers(trained):
    need_module("gguf")
    need_module("openai")
    from openai import OpenAI

    folder, guide, expected = trained
    exported(folder / "guide", "format=gguf")
    with llama_server("out/guide.gguf") as server, OpenAI(base_url=f"{server.base_url}/v1", api_key="-") as client:
        replies = [client.chat.completions.create(model="guide", messages=messages(*task)) for task in UNSEEN]
        prompt = server.post("/apply-template", json={"messages": messages(*UNSEEN[0])}).json()["prompt"]
        tokens = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
        first = server.post("/completion", json={"prompt": tokens, "n_predict": 1, "n_probs": 4}).json()
    assert [reply.choices[0].message.content or None for reply in replies] == expected
    assert tokens == guide.encode(*UNSEEN[0])
    likeliest = {choice["id"]: choice["logprob"] for choice in first["completion_probabilities"][0]["top_logprobs"]}
    log_probs = guide.prefill([tokens]).logits[0].log_softmax(-1)
    assert list(likeliest.values()) == pytest.approx(log_probs[list(likeliest)].tolist(), abs=0.1)


@only_llama
@pytest.mark.parametrize("quantisation", ["f16", "q5_0", "q4_0"])
def test_each_quantisation_is_written_as_it_was_checked(trained, quantisation):
    need_module("gguf")
    import gguf

    exported(trained[0] / "guide", "format=gguf", f"quantisation={quantisation}")
    kinds = {tensor.name: tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader("out/guide.gguf").tensors}
    assert kinds["blk.0.ffn_up.weight"] == quantisation and "output.weight" not in kinds
    assert kinds["token_embd.weight"] == ("f16" if quantisation == "f16" else "q8_0")
    template = r'{{ "<s>{{\"Task\"}} " }}{{ .Prompt }}{{ "\n" }}{{ .System }}{{ "\nHint →\n" }}'
    assert f'TEMPLATE """{template}"""\nPARAMETER temperature 0\n' in Path("out/Modelfile").read_text()


@only_llama
def test_the_check_sees_what_quantising_does_and_keeps_the_earlier_export(trained, monkeypatch):
    need_module("gguf")
    import gguf

    exported(trained[0] / "guide", "format=gguf")
    earlier = Path("out/guide.gguf").read_bytes()
    quantize = gguf.quantize
    monkeypatch.setattr(gguf, "quantize", lambda numbers, kind: quantize(numbers[::-1].copy(), kind))
    with pytest.raises(MempiError, match=r"too unlike the guide.*try quantisation=q8_0"):
        exported(trained[0] / "guide", "format=gguf", "quantisation=q4_0")
    assert Path("out/guide.gguf").read_bytes() == earlier


@only_llama
@pytest.mark.parametrize(("threshold", "hints"), [(0, [entry.hint for entry in BANK[:4]]), (1, [None] * 4)])
def test_a_threshold_is_folded_in(trained, threshold, hints):
    exported(trained[0] / "guide", "format=transformers", f"threshold={threshold}")
    assert by_the_pipeline() == hints


def test_a_stage_one_adapter_always_speaks_and_needs_no_tasks():
    guide = tiny_guide()
    fine_tune(guide, [Entry("a", "", "Look.")], epochs=30, learning_rate=1e-2, batch_size=1, seed=0)
    guide.save_pretrained("mine")
    assert "always speaks" in exported("mine", "format=transformers")
    assert by_the_pipeline([("a", "")]) == [guide.advise("a").text] == ["Look."]
    with pytest.raises(MempiError, match="would never speak"):
        exported("mine", "format=transformers", "threshold=0.7")


@only_llama
def test_away_from_its_run_a_guide_needs_a_bank(trained):
    shutil.copytree(trained[0] / "guide", "mine")
    with pytest.raises(MempiError, match="give bank="):
        exported("mine", "format=transformers")
    assert not Path("out").exists()
    assert "held out" in exported("mine", "format=transformers", f"bank={trained[0]}/bank.jsonl")


@pytest.mark.parametrize(("lead", "share"), [(0.1, 1.0), (1.0, 0.0)])
def test_one_clearly_changed_token_counts_against_its_whole_hint(lead, share):
    tokenizer = small_tokenizer("qwen2")
    answer = Answer(("a", ""), margin=1.0, hint=(50,) * 30, speaks=True)
    logits = torch.zeros(30, len(tokenizer))
    logits[:, 50] = 5
    logits[7, 51] = 5 + lead
    agreement = measure_agreement(
        SimpleNamespace(get_output_embeddings=torch.nn.Identity), tokenizer, [(answer, logits)]
    )
    assert (agreement.same_hints, agreement.share) == (0, share)


def test_no_task_is_both_fitted_and_checked():
    save_bank(Path("bank.jsonl"), BANK * 2)
    from_bank = find_tasks(Path(), None)
    assert (len(from_bank.fitted), len(from_bank.checked)) == (40, 20)
    assert not set(from_bank.fitted) & set(from_bank.checked)
    played = [(BANK[0].task, BANK[0].observation), *UNSEEN, *UNSEEN]
    write_jsonl(Path("episodes.jsonl"), [{"task": {"goal": goal}, "observation": seen} for goal, seen in played])
    from_run = find_tasks(Path(), None)
    assert len(from_run.fitted) == 60 and sorted(from_run.checked) == sorted(UNSEEN)


def test_a_run_of_the_last_release_is_checked_on_its_test_tasks():
    need_module("gguf")
    card = exported(STORED, "format=gguf", "min_agreement=0")
    assert "on the tasks of its run's comparison" in card and "These are the two-headed guide's." in card
    assert json.loads(Path("out/export.json").read_text())["agreement"]["tasks"] == 2


def test_another_architecture_is_refused_as_gguf_and_taken_as_transformers():
    need_module("gguf")
    shape = AutoConfig.for_model("gpt2", vocab_size=340, n_embd=32, n_layer=1, n_head=2)
    AutoModelForCausalLM.from_config(shape).save_pretrained("base")
    small_tokenizer("qwen2").save_pretrained("base")
    guide = shake(Guide.create("base", PromptFormat(max_hint_tokens=4), Lora(), "cpu"))
    guide.threshold = 1.0
    guide.save_pretrained("mine")
    save_bank(Path("bank.jsonl"), BANK)
    with pytest.raises(MempiError, match="this one is gpt2; use format=transformers"):
        exported("mine", "format=gguf", "bank=bank.jsonl")
    exported("mine", "format=transformers", "bank=bank.jsonl")
    assert by_the_pipeline() == [None] * 4


def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused():
    need_module("gguf")
    from mempi_train.standalone.gguf_vocabulary import splitting_rule

    tokenizer = small_tokenizer("llama")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), bytewise])
    assert splitting_rule(tokenizer) == "smollm"
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    with pytest.raises(MempiError, match="SentencePiece"):
        splitting_rule(tokenizer)


def test_a_guide_is_never_replaced_by_a_standalone_export():
    tiny_guide().save_pretrained("mine")
    exported("mine")
    with pytest.raises(MempiError, match="is not an earlier export of format"):
        exported("mine", "format=transformers")
    assert Guide.from_pretrained("out")
